#include "train/checkpoint/save_timer.h"

#include <gtest/gtest.h>

namespace lathe {
namespace {

struct TimedSaves {
  double spent = 0, longest_gap = 0;
};

// Of a run of steps that take a second each.
TimedSaves simulate_saves(std::optional<double> minutes, int steps, double cost) {
  SaveTimer timer(minutes);
  timer.expect_cost(cost);
  TimedSaves saves;
  for (int step = 1; step < steps; ++step) {
    const double now = step + saves.spent;
    saves.longest_gap = std::max(saves.longest_gap, timer.unsaved_seconds(now));
    if (!timer.is_due(now, steps + saves.spent)) continue;
    timer.saved(now, now + cost);
    saves.spent += cost;
  }
  if (saves.spent > 0) saves.spent += cost;
  return saves;
}

TEST(SaveTimer, DefaultCheckpointsTakeUnderAHundredthOfAnyRun) {
  for (const int steps : {601, 1300, 5000, 90'000}) {
    for (const double cost : {0.25, 2.0, 5.0, 40.0, 900.0}) {
      const TimedSaves usual = simulate_saves({}, steps, cost);
      EXPECT_LT(usual.spent, 0.01 * (steps + usual.spent)) << steps << " steps, " << cost;
      EXPECT_LE(usual.longest_gap, cost <= 2 ? 600 : 240 * cost) << steps << " steps, " << cost;
      EXPECT_EQ(simulate_saves(10, steps, cost).longest_gap, 600);
    }
  }
}

}  // namespace
}  // namespace lathe
