#include "eval/intervals.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace lathe {
namespace {

constexpr double kNormalQuantile = 1.959963984540054;  // at 0.975

// At 0.975. From 4 degrees of freedom on, Fisher's expansion is within 0.03% of it.
double student_quantile(int64_t freedom) {
  constexpr double kFirst[] = {NAN, 12.7062, 4.30265, 3.18245};
  if (freedom < std::ssize(kFirst)) return kFirst[freedom];
  const double z = kNormalQuantile, s = z * z, v = static_cast<double>(freedom);
  return z * (1 + (s + 1) / (4 * v) + ((5 * s + 16) * s + 3) / (96 * v * v) +
              (((3 * s + 19) * s + 17) * s - 15) / (384 * std::pow(v, 3)) +
              ((((79 * s + 776) * s + 1482) * s - 1920) * s - 945) / (92160 * std::pow(v, 4)));
}

}  // namespace

Estimate estimate_share(int64_t hits, int64_t rows) {
  const double n = static_cast<double>(rows), share = static_cast<double>(hits) / n, z = kNormalQuantile;
  const double centre = (n * share + z * z / 2) / (n + z * z);
  const double margin = z * std::sqrt(n * share * (1 - share) + z * z / 4) / (n + z * z);
  return {share, hits == 0 ? 0 : centre - margin, hits == rows ? 1 : centre + margin};
}

Estimate estimate_share_difference(int64_t gained, int64_t lost, int64_t rows) {
  // Half a row is added to each cell of the 2 x 2 table.
  const auto n = static_cast<double>(rows + 2), net = static_cast<double>(gained - lost);
  const double margin = kNormalQuantile * std::sqrt(static_cast<double>(gained + lost + 1) - net * net / n);
  return {net / static_cast<double>(rows), std::max((net - margin) / n, -1.0),
          std::min((net + margin) / n, 1.0)};
}

Estimate estimate_ratio(std::span<const double> totals, std::span<const double> counts) {
  const double count = std::accumulate(counts.begin(), counts.end(), 0.0);
  const double ratio = std::accumulate(totals.begin(), totals.end(), 0.0) / count;
  double squares = 0;
  for (size_t i = 0; i < totals.size(); ++i) squares += std::pow(totals[i] - ratio * counts[i], 2);
  const auto n = static_cast<double>(totals.size());
  const double margin = student_quantile(std::ssize(totals) - 1) * std::sqrt(squares * n / (n - 1)) / count;
  return {ratio, ratio - margin, ratio + margin};
}

}  // namespace lathe
