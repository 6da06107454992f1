#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "train/rl/rewards/reward.h"

namespace lathe {

struct RewardOptions {
  std::vector<Reward> functions;  // from the APIs
  std::vector<std::string> built_in, commands;
  std::vector<double> weights;  // of all three, in that order; empty to keep each one's own
  double timeout = 300;         // seconds for one reward on one batch; 0 is no limit
};

void add_reward_fields(Fields& fields, RewardOptions& options);

struct SampleRewards {
  Scores parts;                 // by reward
  std::optional<double> total;  // the weighted sum of those that apply; nothing if none does
  std::map<std::string, std::string> notes;
};

struct BatchRewards {
  std::vector<std::vector<SampleRewards>> groups;
  std::map<std::string, double> metrics;  // that the rewards logged, as means over the ranks
};

// All of a run's rewards.
class RewardSet {
 public:
  // `should_stop` is this rank's own, and may be empty.
  RewardSet(const RewardOptions& options, const PromptSet& prompts, int64_t max_new_tokens,
            std::function<bool()> should_stop);

  // Their names differ.
  const std::vector<Reward>& rewards() const { return rewards_; }
  // Changes if the totals would.
  std::string identity() const;

  // Each rank scores the groups that it sampled, and all get all the scores. `batch` has no samples yet. If a
  // reward fails on any rank, all throw SharedFailure. Nothing if a rank was told to stop.
  std::optional<BatchRewards> score(const std::vector<RolloutGroup>& groups, RewardBatch batch,
                                    Ranks& ranks) const;

 private:
  Scores call(const Reward& reward, RewardBatch& batch) const;
  BatchRewards gather(const std::vector<RolloutGroup>& groups, const RewardBatch& batch,
                      const std::vector<Scores>& scores, Ranks& ranks) const;

  std::vector<Reward> rewards_;
  double timeout_;
  std::function<bool()> should_stop_;
};

}  // namespace lathe
