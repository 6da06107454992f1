#include "train/checkpoint/save_timer.h"

#include <gtest/gtest.h>

namespace lathe {
namespace {

TEST(SaveTimer, SlowSavesStretchOnlyTheDefaultInterval) {
  for (const double cost : {0.1, 5.0, 40.0, 900.0}) {
    SaveTimer usual({}), chosen(10);
    EXPECT_FALSE(usual.is_due(599));
    EXPECT_TRUE(usual.is_due(600));
    for (SaveTimer* timer : {&usual, &chosen}) timer->saved(600, 600 + cost);
    EXPECT_LT(cost, 0.01 * usual.interval());
    EXPECT_EQ(usual.interval() == 600, cost <= 5);
    EXPECT_EQ(chosen.interval(), 600);
  }
}

}  // namespace
}  // namespace lathe
