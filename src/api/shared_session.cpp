#include "api/shared_session.h"

#include <chrono>

#include "api/options.h"

namespace lathe::api {

SharedSession::Lock::Lock(SharedSession& shared, const Poll& poll)
    : shared_(shared), device_(*shared.device.backend) {
  if (shared.holder_.load() == std::this_thread::get_id())
    fail("a model was called from inside one of its own calls. Let that call end first.");
  do {
    if (poll) poll();
  } while (!shared.mutex_.try_lock_for(std::chrono::milliseconds(20)));
  shared.holder_ = std::this_thread::get_id();
}

SharedSession::Lock::~Lock() {
  shared_.holder_ = std::thread::id();
  shared_.mutex_.unlock();
}

SharedSession::SharedSession(const Hardware& hardware, uint64_t seed,
                             const std::function<lathe::Model(const DeviceContext&)>& load)
    : device(device_options(hardware)),
      model(load(device)),
      session(model.make_session(device, seed)),
      programs(session, model) {}

}  // namespace lathe::api
