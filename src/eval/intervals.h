#pragma once

#include <cstdint>
#include <span>

// 95% confidence intervals, for rows that were drawn independently from the cases that matter.
namespace lathe {

struct Estimate {
  double value = 0, low = 0, high = 0;
};

// Wilson's score interval, which also holds for few rows and for shares near 0 or 1.
Estimate estimate_share(int64_t hits, int64_t rows);

// The difference between two shares of the same rows, from the rows that only the first got right (`gained`)
// and only the second (`lost`). It is Agresti and Min's paired interval.
Estimate estimate_share_difference(int64_t gained, int64_t lost, int64_t rows);

// The sum of `totals` over the sum of `counts`, such as a loss per token. The tokens of a row are not
// independent, so the interval is Student's over rows, by the delta method. One row gives bounds that are
// NaN.
Estimate estimate_ratio(std::span<const double> totals, std::span<const double> counts);

}  // namespace lathe
