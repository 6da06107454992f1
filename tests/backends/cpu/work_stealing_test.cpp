#include "backends/cpu/work_stealing.h"

#include <gtest/gtest.h>

#include "core/random.h"

namespace lathe {
namespace {

TEST(WorkStealing, SchedulesEveryIndexOnceAndKeepsBatchesApart) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    uint64_t counter = 0;
    const auto below = [&](int limit) { return static_cast<int>(random_bits(seed, counter++) % limit); };
    const int threads = 1 + below(6), count = below(90), batch = 1 + below(8), present = 1 + below(threads);
    cpu::WorkStealing scheduler(threads);
    scheduler.distribute(count, batch);
    std::vector<int> taken(count);
    for (auto range = scheduler.take(0); range.begin < range.end; range = scheduler.take(below(present))) {
      EXPECT_EQ(range.begin / batch, (range.end - 1) / batch);
      for (int i = range.begin; i < range.end; ++i) ++taken.at(i);
    }
    EXPECT_EQ(taken, std::vector<int>(count, 1)) << "seed " << seed;
  }
}

}  // namespace
}  // namespace lathe
