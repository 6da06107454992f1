#include "eval/intervals.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <vector>

namespace lathe {
namespace {

constexpr int kTrials = 4000;
// Four standard errors of a coverage of 95%, over that many trials.
const double kCoverageError = 4 * std::sqrt(0.95 * 0.05 / kTrials);

bool covers(const Estimate& estimate, double truth) {
  return estimate.low <= truth && truth <= estimate.high;
}

// The figures are those of SciPy's binomtest(hits, rows).proportion_ci(method="wilson").
TEST(IntervalsTest, SharesHaveWilsonsInterval) {
  EXPECT_NEAR(estimate_share(81, 263).low, 0.25528852, 1e-8);
  EXPECT_NEAR(estimate_share(81, 263).high, 0.36620958, 1e-8);
  EXPECT_EQ(estimate_share(0, 20).low, 0);
  EXPECT_NEAR(estimate_share(0, 20).high, 0.16112516, 1e-8);
  EXPECT_EQ(estimate_share(20, 20).high, 1);
}

// The figures are those of SciPy's t.ppf(0.975, rows - 1).
TEST(IntervalsTest, RowsOfOneTokenHaveStudentsInterval) {
  for (const auto& [rows, quantile] :
       {std::pair{2, 12.70620474}, {4, 3.18244631}, {6, 2.57058184}, {30, 2.04522964}}) {
    std::vector<double> totals(rows, 1), counts(rows, 1);
    std::fill_n(totals.begin(), rows / 2, 3);
    const Estimate mean = estimate_ratio(totals, counts);
    EXPECT_EQ(mean.value, 2);
    EXPECT_NEAR((mean.high - 2) * std::sqrt(rows - 1), quantile, 3e-4 * quantile) << rows;
  }
  EXPECT_TRUE(std::isnan(estimate_ratio(std::vector{3.0}, std::vector{2.0}).low));
}

TEST(IntervalsTest, APairedDifferenceIsCovered95TimesIn100) {
  std::mt19937 random(1);
  std::discrete_distribution<int> outcome{0.15, 0.05, 0.8};  // gained, lost, the same
  int covered = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    int64_t counts[3] = {};
    for (int row = 0; row < 100; ++row) ++counts[outcome(random)];
    covered += covers(estimate_share_difference(counts[0], counts[1], 100), 0.1);
  }
  EXPECT_NEAR(static_cast<double>(covered) / kTrials, 0.95, kCoverageError);
}

TEST(IntervalsTest, ALossIsCoveredThoughTheTokensOfARowAreAlike) {
  std::mt19937 random(1);
  std::normal_distribution<double> difficulty(2, 0.5);
  std::uniform_int_distribution<int> length(1, 50);
  int covered = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    std::vector<double> totals, counts;
    for (int row = 0; row < 100; ++row) {
      counts.push_back(length(random));
      totals.push_back(counts.back() * difficulty(random));
    }
    covered += covers(estimate_ratio(totals, counts), 2);
  }
  EXPECT_NEAR(static_cast<double>(covered) / kTrials, 0.95, kCoverageError);
}

}  // namespace
}  // namespace lathe
