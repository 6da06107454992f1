#include "data/examples/packing.h"

#include <gmock/gmock.h>
#include <rapidcheck/gtest.h>

#include <algorithm>

namespace lathe {
namespace {

using testing::ElementsAre;

RC_GTEST_PROP(Packing, EverySequenceIsPlacedOnceWithinTheLimits, ()) {
  const int64_t max_tokens = *rc::gen::inRange(1, 200), max_sequences = *rc::gen::inRange(1, 9);
  const auto lengths =
      *rc::gen::container<std::vector<int64_t>>(rc::gen::inRange<int64_t>(0, max_tokens + 1));
  std::vector<int> placed(lengths.size());
  for (const std::vector<int64_t>& group : pack(lengths, max_tokens, max_sequences)) {
    int64_t tokens = 0;
    for (const int64_t index : group) {
      tokens += lengths[index];
      ++placed[index];
    }
    RC_ASSERT(!group.empty());
    RC_ASSERT(tokens <= max_tokens);
    RC_ASSERT(std::ssize(group) <= max_sequences);
  }
  RC_ASSERT(placed == std::vector<int>(lengths.size(), 1));
}

TEST(Packing, WindowsPredictEachTokenOnce) {
  EXPECT_THAT(windows_of(std::vector{1, 2, 3, 4, 5, 6}, 2),
              ElementsAre(ElementsAre(1, 2, 3), ElementsAre(3, 4, 5), ElementsAre(5, 6)));
}

}  // namespace
}  // namespace lathe
