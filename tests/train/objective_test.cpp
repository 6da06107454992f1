#include <gmock/gmock.h>

#include "support/models.h"
#include "support/ranks.h"
#include "support/temporary_folder.h"
#include "train/checkpoint/run_folder.h"
#include "train/loop.h"
#include "train/run.h"

namespace lathe {
namespace {

// Cross-entropy, which also keeps each pass's loss.
struct PassLosses final : Objective {
  void weigh(std::span<const ScoredExample> examples, int64_t pass) override {
    losses.resize(pass + 1);
    for (const ScoredExample& example : examples) {
      for (const float log_prob : example.log_probs) losses[pass] -= log_prob;
    }
  }
  Outcome finish() override { return {7, {{"passes", static_cast<double>(losses.size())}}}; }

  std::vector<double> losses;
};

struct ObjectiveRig {
  static Model trainable() {
    Model model = tiny_model("gpt2", R"({"n_layer": 1})");
    train_everything(model.graph());
    return model;
  }

  DeviceContext device{on_cpu()};
  Model model = trainable();
  Session session = model.make_session(device, 1);
  Trainer trainer{session, plan_training(model.graph(), device, {}, 40, true), {}};
  const std::vector<Example> examples{fully_trained(random_ids(30, 1)), fully_trained(random_ids(9, 2))};
};

TEST(Objectives, PassesOverABatchEqualAsManySteps) {
  ObjectiveRig steps, passes;
  for (int64_t step = 1; step <= 3; ++step)
    run_one_step(steps.trainer, batch_of_examples(steps.examples), step, 0.01);
  StepBatch batch = batch_of_examples(passes.examples);
  const auto objective = std::make_shared<PassLosses>();
  batch.objective = objective;
  batch.passes = 3;
  const StepResult result = run_one_step(passes.trainer, batch, 1, 0.01);
  EXPECT_EQ(result.loss, 7);
  EXPECT_THAT(result.metrics, testing::ElementsAre(testing::Pair("passes", 3)));
  EXPECT_LT(objective->losses.at(2), objective->losses.at(0));
  EXPECT_EQ(passes.trainer.evaluate(passes.examples), steps.trainer.evaluate(steps.examples));
}

TEST(Objectives, AnEmptyBatchHasAGradientOfZero) {
  ObjectiveRig rig;
  const double before = rig.trainer.evaluate(rig.examples);
  EXPECT_EQ(run_one_step(rig.trainer, {.objective = std::make_shared<PassLosses>()}, 1, 0.01).gradient_norm,
            0);
  EXPECT_EQ(rig.trainer.evaluate(rig.examples), before);
}

TEST(Objectives, AFailureOnOneRankLeavesACheckpoint) {
  const TempFolder folder;
  const std::vector<Example> examples{fully_trained(random_ids(12, 1)), fully_trained(random_ids(12, 2))};
  const auto job = [&](const std::shared_ptr<Ranks>& ranks) {
    DeviceOptions how = on_cpu();
    how.ranks = ranks;
    DeviceContext device(how);
    const auto batch_for = [&](int64_t step) {
      run_or_fail_together(*ranks, [&] {
        if (step == 3 && ranks->rank() == 1) fail("the reward broke");
      });
      return batch_of_examples(examples);
    };
    const auto start = [&](const RunContext&) { return RunningObjective{{batch_for, true}}; };
    const TrainingData data{.size = 2, .longest = 11, .objective = ObjectiveSetup{.start = start}};
    const RunOptions options{.train = {.batch = 2, .steps = 5, .learning_rate = 0.01}, .out = folder / "out"};
    EXPECT_THAT([&] { train(device, ObjectiveRig::trainable(), data, options, "", {}); },
                testing::ThrowsMessage<Error>(testing::HasSubstr("the reward broke")));
  };
  on_ranks(2, job);
  EXPECT_THAT(steps_in(folder / "out"), testing::ElementsAre(2));
}

}  // namespace
}  // namespace lathe
