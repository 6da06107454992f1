#include "core/random.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <numeric>
#include <set>
#include <vector>

namespace lathe {
namespace {

RC_GTEST_PROP(Random, AShuffleIsAPermutation, (uint64_t key)) {
  const int64_t size = *rc::gen::inRange(1, 600);
  std::set<int64_t> seen;
  for (int64_t i = 0; i < size; ++i) seen.insert(shuffled(i, size, key));
  RC_ASSERT(std::ssize(seen) == size);
  RC_ASSERT(*seen.begin() == 0);
  RC_ASSERT(*seen.rbegin() == size - 1);
}

TEST(Random, NormalNumbersHaveTheirStdHoweverTheyAreSplit) {
  std::vector<float> whole(100000), tail(1001);
  fill_normal(whole.data(), 0, std::ssize(whole), 7, 0.5f);
  fill_normal(tail.data(), 500, std::ssize(tail), 7, 0.5f);
  EXPECT_TRUE(std::equal(tail.begin(), tail.end(), whole.begin() + 500));
  EXPECT_NEAR(std::accumulate(whole.begin(), whole.end(), 0.0) / 1e5, 0, 0.005);
  EXPECT_NEAR(std::inner_product(whole.begin(), whole.end(), whole.begin(), 0.0) / 1e5, 0.25, 0.005);
}

}  // namespace
}  // namespace lathe
