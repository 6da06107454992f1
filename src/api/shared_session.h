#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <thread>

#include "backends/devices.h"
#include "generate/inference_programs.h"
#include "lathe/model.h"
#include "runtime/session.h"

namespace lathe::api {

// A model's session behind a lock. Every handle to the model shares it, from any thread.
class SharedSession {
 public:
  // Every member needs one, except `model`, which never changes. No handle takes one in its destructor,
  // because waiting there could deadlock a garbage collector.
  class Lock {
   public:
    explicit Lock(SharedSession& shared, const Poll& poll = {});
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock();

   private:
    SharedSession& shared_;
    const DeviceScope device_;
  };

  // `load` returns the model once it has checked that the weights fit the device.
  SharedSession(const Hardware& hardware, uint64_t seed,
                const std::function<lathe::Model(const DeviceContext&)>& load);

  DeviceContext device;
  const lathe::Model model;
  Session session;
  InferencePrograms programs;

 private:
  std::timed_mutex mutex_;
  std::atomic<std::thread::id> holder_;
};

}  // namespace lathe::api
