#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

namespace lathe {

inline double quantile(std::vector<double> values, double share) {
  std::sort(values.begin(), values.end());
  const double place = share * static_cast<double>(values.size() - 1);
  return std::lerp(values[static_cast<size_t>(place)], values[static_cast<size_t>(std::ceil(place))],
                   place - std::floor(place));
}

}  // namespace lathe
