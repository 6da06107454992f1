#include "api/engine.h"

#include <algorithm>

#include "api/options.h"

namespace lathe::api {

Engine::Lock::Lock(Engine& engine, const Poll& poll) : engine_(engine), device_(*engine.device.backend) {
  if (engine.holder_.load() == std::this_thread::get_id())
    fail("a model was called from inside one of its own calls. Let that call end first.");
  do {
    if (poll) poll();
  } while (!engine.mutex_.try_lock_for(std::chrono::milliseconds(20)));
  engine.holder_ = std::this_thread::get_id();
}

Engine::Lock::~Lock() {
  engine_.holder_ = std::thread::id();
  engine_.mutex_.unlock();
}

Engine::Engine(const Hardware& hardware, uint64_t seed,
               const std::function<lathe::Model(const DeviceContext&)>& load)
    : device(device_options(hardware)),
      model(load(device)),
      store(model.make_store(*device.backend, device.threads, seed)) {}

DecodePlan Engine::plan_beside_weights(const DecodeOptions& options, std::string_view remedy) const {
  DecodePlan plan = plan_decoding(model, device, options);
  const int64_t each = ceil_div(options.length, kPageTokens), page = page_bytes(plan.program);
  const int64_t spare = usable_memory(*device.backend) - plan.memory.activations;
  // Half of it, as a model may have a generator, a scorer and caches.
  plan.pages = std::clamp(spare / 2 / std::max<int64_t>(page, 1), each,
                          options.pages > 0 ? options.pages : options.sequences * each);
  plan.memory = {.activations = plan.memory.activations, .kv_cache = plan.pages * page};
  require_fit(plan.memory, *device.backend, remedy);
  return plan;
}

// So that lengths that creep up from call to call seldom need a new plan.
int64_t Engine::roomy(int64_t length) const {
  return std::min(round_up(std::max<int64_t>(length, 1), 256), model.architecture.position_limit());
}

Generator& Engine::generator(int64_t samples, int64_t length, int64_t batch) {
  const DecodeOptions size{.sequences = std::min(std::max(samples, generator_size_.sequences), batch),
                           .length = std::max(roomy(length), generator_size_.length)};
  if (generator_ && size.sequences == generator_size_.sequences && size.length == generator_size_.length)
    return *generator_;
  generator_.reset();
  generator_size_ = {0, 0};
  generator_.emplace(device, model, store,
                     plan_beside_weights(size, "Try a lower max_new_tokens or batch, or shorter prompts."));
  generator_size_ = size;
  return *generator_;
}

Scorer& Engine::scorer(int64_t length) {
  if (scorer_ && length <= scorer_length_) return *scorer_;
  scorer_.reset();
  scorer_length_ = roomy(length);
  Program program = compile_for_scoring(model, device, scorer_length_);
  require_fit({.activations = program.arena_bytes}, *device.backend, "Score shorter sequences.");
  return scorer_.emplace(device, store, std::move(program));
}

}  // namespace lathe::api
