#include "data/corpus/blend.h"

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "core/random.h"

namespace lathe {
namespace {

TEST(Blend, HoldsItsWeightsAndCountsEachMembersSamples) {
  for (uint64_t seed = 0; seed < 30; ++seed) {
    std::vector<int64_t> weights(1 + seed % 9), counts(weights.size());
    for (size_t i = 0; i < weights.size(); ++i)
      weights[i] = 1 + static_cast<int64_t>(random_bits(seed, i) % 40);
    const int64_t sum = std::accumulate(weights.begin(), weights.end(), int64_t{0});
    const Blend blend(weights);
    for (int64_t sample = 0; sample < sum; ++sample) {
      const auto entry = blend.at(sample);
      ASSERT_EQ(entry.count, counts[entry.member]++);
      ASSERT_NEAR(counts[entry.member], (sample + 1.0) * weights[entry.member] / sum,
                  std::log2(weights.size()));
      ASSERT_EQ(blend.at(sample + (sum << 50)).count, entry.count + (weights[entry.member] << 50));
    }
    EXPECT_EQ(counts, weights);
  }
}

}  // namespace
}  // namespace lathe
