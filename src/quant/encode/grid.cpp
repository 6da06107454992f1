#include "quant/encode/grid.h"

#include <cmath>
#include <cstring>

namespace lathe {
namespace {

// Every CPU has vectors of this width, so all of them add in the same order and choose alike.
using Quad = float __attribute__((vector_size(16)));

Quad quad_at(const float* values) {
  Quad quad;
  std::memcpy(&quad, values, sizeof quad);
  return quad;
}

float total_of(Quad quad) { return (quad[0] + quad[1]) + (quad[2] + quad[3]); }

Quad nearest_levels(const Levels& levels, Quad values) {
  if (levels.table.empty()) return nearest_integer(values, levels.lowest, levels.highest);
  const Quad doubled = values + values;
  Quad nearest = Quad{} + levels.lowest;
  for (size_t i = 1; i < levels.table.size(); ++i) {
    const float below = levels.table[i - 1], above = levels.table[i];
    nearest += doubled > below + above ? Quad{} + (above - below) : Quad{};
  }
  return nearest;
}

}  // namespace

// Over the weights, times their costs. A residual is a weight less its rounded value: fitting a correction to
// residuals loses fewer digits than fitting the weights anew.
struct WeightGroup::Sums {
  float cost, level, level_squared, residual, level_residual, error;
};

WeightGroup::WeightGroup(const float* weights, const float* importance, int count) : count_(count) {
  std::copy_n(weights, count, weights_);
  const auto [low, high] = std::minmax_element(weights, weights + count);
  low_ = *low;
  high_ = *high;
  // Without calibration, a large weight is the best sign of one that matters, as in fit_int4_scale().
  const float inverse = inverse_or_zero(extreme()), emphasis = importance ? 1 : 4;
  const float most = importance ? *std::max_element(importance, importance + count) : 0;
  for (int i = 0; i < count; ++i) {
    const float share = weights[i] * inverse;
    costs_[i] = (most > 0 ? importance[i] / most + 1e-6f : 1) * (1 + emphasis * share * share);
  }
}

WeightGroup::Sums WeightGroup::sums(const Levels& levels, Grid grid) const {
  const float inverse = inverse_or_zero(grid.scale);
  Quad cost{}, level{}, level_squared{}, residual{}, level_residual{}, error{};
  for (int i = 0; i < count_; i += 4) {
    const Quad shifted = quad_at(weights_ + i) + grid.offset, c = quad_at(costs_ + i);
    const Quad l = nearest_levels(levels, shifted * inverse), r = shifted - l * grid.scale;
    cost += c;
    level += c * l;
    level_squared += c * l * l;
    residual += c * r;
    level_residual += c * l * r;
    error += c * r * r;
  }
  return {total_of(cost),     total_of(level),          total_of(level_squared),
          total_of(residual), total_of(level_residual), total_of(error)};
}

float WeightGroup::error(const Levels& levels, Grid grid) const { return sums(levels, grid).error; }

float WeightGroup::fit_scale(const Levels& levels) const {
  float best = extreme() / levels.lowest, least = INFINITY;
  // The extreme goes to within one step of either end of the levels.
  for (const int end : {0, levels.count() - 1}) {
    const float level = levels.at(end), step = level - levels.at(end == 0 ? 1 : end - 1);
    const int tries = end == 0 || !levels.table.empty() ? 4 : 0;  // even levels have one more below zero
    for (int i = -tries; i <= tries; ++i) {
      const float scale = extreme() / (level + step * static_cast<float>(i) / 4);
      const Sums s = sums(levels, {scale});
      const float correction = s.level_residual * inverse_or_zero(s.level_squared);
      const float error = s.error - correction * s.level_residual;
      if (error >= least) continue;
      least = error;
      best = scale + correction;
    }
  }
  return best;
}

Grid WeightGroup::fit_scale_and_offset(const Levels& levels, bool allows_negative_offset) const {
  const float low = allows_negative_offset ? low_ : std::min(low_, 0.0f),
              step = (high_ - low) / levels.highest;
  Grid best{step, -low};
  float least = INFINITY;
  // Each end of the range moves inwards by these shares of a step.
  constexpr float kInsets[] = {-0.4f, -0.1f, 0.2f, 0.5f};
  for (const float bottom : kInsets) {
    for (const float top : kInsets) {
      const Grid grid{step * (1 - (bottom + top) / levels.highest), -(low + bottom * step)};
      const Sums s = sums(levels, grid);
      const float determinant = s.level_squared * s.cost - s.level * s.level;
      const float inverse = determinant > 1e-4f * s.level_squared * s.cost ? 1 / determinant : 0;
      float slope = (s.level_residual * s.cost - s.level * s.residual) * inverse;
      float shift = (s.residual - slope * s.level) / s.cost;
      if (!allows_negative_offset && shift > grid.offset) {
        shift = grid.offset;
        slope = (s.level_residual - shift * s.level) * inverse_or_zero(s.level_squared);
      }
      const float error = s.error - 2 * (slope * s.level_residual + shift * s.residual) +
                          slope * (slope * s.level_squared + 2 * shift * s.level) + shift * shift * s.cost;
      if (error >= least || grid.scale + slope < 0) continue;
      least = error;
      best = {grid.scale + slope, grid.offset - shift};
    }
  }
  return best;
}

}  // namespace lathe
