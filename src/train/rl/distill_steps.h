#pragma once

#include <optional>

#include "train/objectives/setup.h"
#include "train/rl/rollouts.h"
#include "train/rl/sample_log.h"

namespace lathe {

// The batches of on-policy distillation, which are the student's own samples. The trainer's programs must end
// in the divergence from a teacher. Every rank makes the same calls.
class DistillSteps {
 public:
  // `prompts` and `context` must stay.
  DistillSteps(const PromptSet& prompts, const RolloutPlan& plan, const Path& out, const RunContext& context);

  StepBatch batch_for(int64_t step);
  // Nothing if it was told to stop.
  std::optional<Outcome> validate();

 private:
  const RunContext& context_;
  Ranks& ranks_;
  Rollouts rollouts_;
  std::optional<SampleLog> log_;  // on the first rank
};

}  // namespace lathe
