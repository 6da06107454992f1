#include "train/rl/reward_report.h"

#include <fmt/format.h>

#include <cmath>

#include "core/json.h"
#include "train/rl/advantages.h"

namespace lathe {
namespace {

double mean_or_nan(const Spread& spread) { return spread.count > 0 ? spread.mean : NAN; }

Json number_or_null(std::optional<double> value) { return value ? Json(*value) : Json(); }

}  // namespace

std::vector<Scores> totals_of(const BatchRewards& rewards) {
  std::vector<Scores> totals;
  for (const std::vector<SampleRewards>& group : rewards.groups) {
    Scores& of_group = totals.emplace_back();
    for (const SampleRewards& sample : group) of_group.push_back(sample.total);
  }
  return totals;
}

Outcome report_rewards(const std::vector<RolloutGroup>& groups, const BatchRewards& rewards,
                       const RewardSet& set) {
  Scores totals, is_equal;
  std::vector<Scores> parts(set.rewards().size());
  for (const Scores& group : totals_of(rewards)) {
    totals.insert(totals.end(), group.begin(), group.end());
    is_equal.emplace_back(spread_of(group).deviation == 0 ? 1 : 0);
  }
  for (const std::vector<SampleRewards>& group : rewards.groups) {
    for (const SampleRewards& sample : group) {
      for (size_t i = 0; i < parts.size(); ++i) parts[i].push_back(sample.parts[i]);
    }
  }
  const Spread total = spread_of(totals);
  const double equal = spread_of(is_equal).mean;
  const Outcome lengths = report_lengths(groups);
  // The names are TRL's.
  Outcome outcome{.metrics = {{"reward", mean_or_nan(total)},
                              {"reward_std", total.deviation},
                              {"frac_reward_zero_std", equal}},
                  .headline = fmt::format("reward {:.4f}  all-equal groups {:.0f}%  {}", mean_or_nan(total),
                                          100 * equal, lengths.headline)};
  outcome.metrics.insert(outcome.metrics.end(), lengths.metrics.begin(), lengths.metrics.end());
  for (size_t i = 0; i < parts.size(); ++i)
    outcome.metrics.emplace_back(fmt::format("rewards/{}/mean", set.rewards()[i].name),
                                 mean_or_nan(spread_of(parts[i])));
  // With a prefix, they cannot replace a metric of the run's own.
  for (const auto& [name, value] : rewards.metrics) outcome.metrics.emplace_back("logged/" + name, value);
  return outcome;
}

Json describe_rewards(const SampleRewards& rewards, double advantage, const RewardSet& set) {
  Json row{{"reward", number_or_null(rewards.total)}, {"advantage", advantage}};
  for (size_t i = 0; i < rewards.parts.size(); ++i)
    row["rewards"][set.rewards()[i].name] = number_or_null(rewards.parts[i]);
  for (const auto& [name, text] : rewards.notes) row["notes"][name] = text;
  return row;
}

}  // namespace lathe
