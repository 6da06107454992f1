#include "train/loop.h"

#include <gtest/gtest.h>

#include <numeric>

#include "generate/scorer.h"
#include "lathe/error.h"
#include "support/models.h"

namespace lathe {
namespace {

Model trainable_gpt(const std::string& changes = "{}") {
  Model model = tiny_model("gpt2", changes);
  train_everything(model.graph());
  return model;
}

struct LoopSetup {
  DeviceContext device{on_cpu()};
  Model model;
  Session session = model.make_session(device, 1);
  Trainer trainer{session, plan_training(model.graph(), device, {}, 40, false), {}};
};

// The scorer runs in the trainer's arena, between its steps.
TEST(Loop, AnOnPolicySourceSeesTheCurrentWeights) {
  LoopSetup setup{.model = trainable_gpt()};
  Scorer scorer(setup.session, setup.model, 40);
  const std::vector<Example> examples{fully_trained(random_ids(30, 1))};
  std::vector<double> scored, trained;
  const auto batch_for = [&](int64_t) {
    const std::vector<float> log_probs = scorer.score(std::array{examples[0].ids})[0];
    scored.push_back(-std::accumulate(log_probs.begin(), log_probs.end(), 0.0) / 29);
    return batch_of_examples(examples);
  };
  EXPECT_TRUE(
      run_steps(setup.trainer, {batch_for, true}, 1, 4,
                {.learning_rate = [](int64_t) { return 0.01; },
                 .after_step = [&](const StepReport& report) { trained.push_back(report.result.loss); }}));
  ASSERT_EQ(scored.size(), 4);
  for (size_t i = 0; i < 4; ++i) {
    // The two differ by the order of 29 f32 additions. Every step lowers the loss by far more.
    EXPECT_NEAR(scored[i], trained[i], 29 * 0x1p-23 * trained[i]);
    EXPECT_TRUE(i == 0 || trained[i] < trained[i - 1] - 0.05);
  }
}

TEST(Loop, OnlyASourceThatIsNotOnPolicyIsPrefetchedAndBothGiveTheSameBits) {
  std::vector<std::vector<double>> losses;
  for (const bool on_policy : {false, true}) {
    LoopSetup setup{.model = trainable_gpt(R"({"resid_pdrop": 0.1})")};
    std::string events;
    losses.emplace_back();
    const auto batch_for = [&](int64_t step) {
      events += "fetch" + std::to_string(step) + " ";
      return StepBatch{3, [step](int64_t index) { return fully_trained(random_ids(10 + index, step)); }};
    };
    const auto after_step = [&](const StepReport& report) {
      events += "done" + std::to_string(report.step) + " ";
      losses.back().push_back(report.result.loss);
    };
    EXPECT_TRUE(run_steps(setup.trainer, {batch_for, on_policy}, 4, 6,
                          {.learning_rate = [](int64_t) { return 0.01; }, .after_step = after_step}));
    EXPECT_EQ(events, on_policy ? "fetch4 done4 fetch5 done5 fetch6 done6 "
                                : "fetch4 fetch5 done4 fetch6 done5 done6 ");
  }
  EXPECT_EQ(losses[0], losses[1]);
}

TEST(Loop, AStoppedLoopDoesNotAskAnOnPolicySourceAgain) {
  LoopSetup setup{.model = trainable_gpt()};
  const std::vector<Example> examples{fully_trained(random_ids(5, 1))};
  int64_t asked = 0;
  const auto batch_for = [&](int64_t step) {
    asked = step;
    return batch_of_examples(examples);
  };
  EXPECT_FALSE(run_steps(
      setup.trainer, {batch_for, true}, 1, 9,
      {.learning_rate = [](int64_t) { return 0.01; }, .before_step = [](int64_t step) { return step < 3; }}));
  EXPECT_EQ(asked, 2);
  EXPECT_EQ(setup.trainer.optimizer().state().updates, 2);
}

TEST(Loop, ABatchNeedsAnExampleAndAWeightForEachOrForNone) {
  LoopSetup setup{.model = trainable_gpt()};
  const std::vector<Example> examples(2, fully_trained(random_ids(5, 1)));
  EXPECT_THROW(run_one_step(setup.trainer, {}, 1, 0.01), Error);
  EXPECT_THROW(run_one_step(setup.trainer, batch_of_examples(examples, {1}), 1, 0.01), Error);
}

}  // namespace
}  // namespace lathe
