#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>

#include "backends/devices.h"
#include "generate/generator.h"
#include "generate/scorer.h"
#include "lathe/model.h"

namespace lathe::api {

// One copy of a model's weights on a machine, which every handle to it shares.
class Engine {
 public:
  // The right to use the engine. All but `model`, which never changes, needs one.
  class Lock {
   public:
    explicit Lock(Engine& engine, const Poll& poll = {});
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock();

   private:
    Engine& engine_;
    const DeviceScope device_;
  };

  // `load` gives the model once it has checked that the weights fit the machine.
  Engine(const Hardware& hardware, uint64_t seed,
         const std::function<lathe::Model(const DeviceContext&)>& load);

  // A plan that fits beside the weights, and whatever else the device holds by now.
  DecodePlan plan_beside_weights(const DecodeOptions& options, std::string_view remedy) const;

  // These are kept from call to call, with the generator's pages, and replaced when they are too small.
  Generator& generator(int64_t samples, int64_t length, int64_t batch);
  Scorer& scorer(int64_t length);
  // With whatever it had left to do.
  void drop_generator() { generator_.reset(); }

  DeviceContext device;
  const lathe::Model model;
  ParameterStore store;

 private:
  int64_t roomy(int64_t length) const;

  std::timed_mutex mutex_;
  std::atomic<std::thread::id> holder_;
  std::optional<Generator> generator_;
  DecodeOptions generator_size_{0, 0};
  std::optional<Scorer> scorer_;
  int64_t scorer_length_ = 0;
};

}  // namespace lathe::api
