#include "train/rl/advantages.h"

#include <cmath>

namespace lathe {

// Welford's method, whose mean does not move while the values equal it.
Spread spread_of(std::span<const std::optional<double>> values) {
  Spread spread;
  double squares = 0;
  for (const std::optional<double>& value : values) {
    if (!value) continue;
    const double change = *value - spread.mean;
    spread.mean += change / static_cast<double>(++spread.count);
    squares += change * (*value - spread.mean);
  }
  if (spread.count > 1) spread.deviation = std::sqrt(squares / static_cast<double>(spread.count - 1));
  return spread;
}

std::vector<std::vector<double>> advantages_of(const std::vector<std::vector<std::optional<double>>>& rewards,
                                               RewardScaling scaling) {
  constexpr double kAddedToDeviation = 1e-4;  // TRL's
  std::vector<std::optional<double>> all;
  for (const auto& group : rewards) all.insert(all.end(), group.begin(), group.end());
  const Spread batch = spread_of(all);
  std::vector<std::vector<double>> advantages;
  for (const auto& group : rewards) {
    const Spread own = spread_of(group);
    const double deviation = (scaling == RewardScaling::group ? own : batch).deviation;
    const double divisor = scaling == RewardScaling::none ? 1 : deviation + kAddedToDeviation;
    std::vector<double>& of_group = advantages.emplace_back();
    for (const std::optional<double>& reward : group)
      of_group.push_back(reward ? (*reward - own.mean) / divisor : 0);
  }
  return advantages;
}

}  // namespace lathe
