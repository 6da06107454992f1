#pragma once

#include <optional>

#include "train/objectives/setup.h"
#include "train/rl/grpo_options.h"
#include "train/rl/sample_log.h"

namespace lathe {

// What GRPO settles before the weights are loaded.
struct GrpoTask {
  GrpoOptions options;
  PromptSet prompts;
  RewardSet rewards;
  RolloutPlan plan;
};

// Samples and rewards the batch of each step. Every rank makes the same calls.
class GrpoSteps {
 public:
  // Both must stay.
  GrpoSteps(const GrpoTask& task, const RunContext& context);

  // Throws StepStopped if it was told to stop.
  StepBatch batch_for(int64_t step);
  // The reward on the held-out prompts. Nothing if it was told to stop.
  std::optional<Outcome> validate(int64_t step);

 private:
  using Advantages = std::vector<std::vector<double>>;

  StepBatch batch_of(std::vector<RolloutGroup> groups, const Advantages& advantages, Outcome report);
  void warn_if_nothing_is_learnt(bool has_gradient);

  const GrpoTask& task_;
  const GrpoOptions& options_;
  const RunContext& context_;
  Ranks& ranks_;
  Rollouts rollouts_;
  std::optional<SampleLog> log_;  // on the first rank
  int64_t idle_steps_ = 0;        // in a row
};

}  // namespace lathe
