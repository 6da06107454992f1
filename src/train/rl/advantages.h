#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace lathe {

// Of the values that are there.
struct Spread {
  int64_t count = 0;
  double mean = 0;       // exact if they are all equal
  double deviation = 0;  // with n - 1; 0 for fewer than two
};

Spread spread_of(std::span<const std::optional<double>> values);

// What an advantage is divided by: the rewards' standard deviation in its group or in the batch, or nothing.
enum class RewardScaling : uint8_t { group, batch, none };

// By group and sample. A sample without a reward is left out of the statistics. Its advantage is exactly 0,
// as are those of a group whose rewards are all equal.
std::vector<std::vector<double>> advantages_of(const std::vector<std::vector<std::optional<double>>>& rewards,
                                               RewardScaling scaling);

}  // namespace lathe
