#pragma once

#include "train/objectives/objective.h"
#include "train/rl/rewards/reward_set.h"

namespace lathe {

// By group and sample.
std::vector<Scores> totals_of(const BatchRewards& rewards);

// The metrics and the headline of a batch of samples. The mean reward is NaN if none has one.
Outcome report_rewards(const std::vector<RolloutGroup>& groups, const BatchRewards& rewards,
                       const RewardSet& set);

// What samples.jsonl says of one sample's rewards.
Json describe_rewards(const SampleRewards& rewards, double advantage, const RewardSet& set);

}  // namespace lathe
