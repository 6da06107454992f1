#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace lathe {

// Losses by step, in bounded memory: as a run grows, neighbouring points are averaged.
class LossSeries {
 public:
  struct Point {
    double step = 0;
    double loss = 0;
    int64_t count = 0;  // of the values that it is the mean of
  };

  // Steps rise. A loss that is not finite is left out.
  void add(int64_t step, double loss);
  const std::vector<Point>& points() const { return points_; }

 private:
  std::vector<Point> points_;
  int64_t per_point_ = 1;
};

std::string loss_curve_svg(const LossSeries& training, const LossSeries& validation);

}  // namespace lathe
