#pragma once

#include <cstdint>
#include <optional>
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
  // The first of the lowest losses, as it was added.
  const std::optional<Point>& lowest() const { return lowest_; }

 private:
  std::vector<Point> points_;
  std::optional<Point> lowest_;
  int64_t per_point_ = 1;
};

// Marks `best_step`, or else the step with the lowest validation loss. Losses that span more than a factor of
// 20 get a logarithmic axis.
std::string loss_curve_svg(const LossSeries& training, const LossSeries& validation,
                           std::optional<int64_t> best_step = {});

}  // namespace lathe
