#pragma once

#include "train/jobs/tuning_job.h"
#include "train/rl/advantages.h"
#include "train/rl/policy_loss.h"
#include "train/rl/rewards/reward_set.h"
#include "train/rl/rollouts.h"

namespace lathe {

// What the tokens' losses are divided by.
enum class GrpoLoss : uint8_t {
  dapo,     // the step's answer tokens
  grpo,     // their answer's length, and the number of answers
  dr_grpo,  // the number of answers times --max-new-tokens
};

struct GrpoOptions {
  FinetuneOptions tuning = post_training_defaults();  // its batch counts prompts
  RolloutOptions rollouts;
  RewardOptions rewards;
  GrpoLoss loss = GrpoLoss::dapo;
  PolicyLossOptions policy;
  RewardScaling scaling = RewardScaling::group;
  int64_t iterations = 1;  // optimizer updates on each batch of samples
  bool masks_truncated = false;
};

void add_grpo_fields(Fields& fields, GrpoOptions& options);

// What a resumed run must keep, besides the settings of options.tuning and the rewards.
Settings grpo_settings(GrpoOptions options);

}  // namespace lathe
