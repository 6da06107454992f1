#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

namespace lathe {

inline double quantile(std::vector<double> values, double share) {
  std::sort(values.begin(), values.end());
  const double position = share * static_cast<double>(values.size() - 1);
  return std::lerp(values[static_cast<size_t>(position)], values[static_cast<size_t>(std::ceil(position))],
                   position - std::floor(position));
}

}  // namespace lathe
