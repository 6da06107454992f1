#include <gtest/gtest.h>

#include "support/models.h"
#include "support/watched_backend.h"
#include "train/method.h"
#include "train/rl/rollouts.h"

namespace lathe {
namespace {

class LimitedBackend final : public WatchedBackend {
 public:
  LimitedBackend(Backend& inner, int64_t bytes) : WatchedBackend(inner), bytes_(bytes) {}
  int64_t available_memory() const override { return bytes_; }

 private:
  int64_t bytes_;
};

TEST(RolloutCache, ShrinksToWhatTrainingLeaves) {
  DeviceContext cpu(on_cpu(1));
  Model model = tiny_model("llama");
  apply_method(model, Method::full, {}, {});
  const auto plan_in = [&](int64_t bytes) {
    const DeviceContext device(on_cpu(1), std::make_unique<LimitedBackend>(*cpu.backend, bytes));
    RolloutOptions options;
    options.sampling.max_new_tokens = 100;
    const RolloutPlan rollouts(model, device, options, {}, 20);
    return plan_training(model.graph(), device, {}, rollouts.longest(), false, {}, rollouts,
                         {.examples_per_row = options.samples, .shares_prompts = true});
  };
  const MemoryPlan roomy = plan_in(int64_t{1} << 40).memory, least = plan_in(1).memory;
  EXPECT_EQ(roomy.kv_cache, 64 * least.kv_cache);  // a step's samples, and one
  // Whenever the leanest plan fits, one is found.
  for (int64_t bytes = least.total() * 107 / 100; bytes < 2 * roomy.total(); bytes += bytes / 3) {
    const TrainPlan plan = plan_in(bytes);
    EXPECT_TRUE(plan.fits()) << bytes;
    EXPECT_GT(plan.memory.kv_cache, bytes > least.total() + roomy.kv_cache / 2 ? least.kv_cache : 0) << bytes;
  }
}

}  // namespace
}  // namespace lathe
