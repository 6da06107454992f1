#pragma once

#include <algorithm>
#include <span>

#include "quant/blocks.h"

// The values that a group of 16 or 32 weights can take, and how they are chosen.
namespace lathe {

// The integers that a format's codes stand for, in rising order.
struct Levels {
  float lowest, highest;
  std::span<const float> table = {};  // if they are not all the integers in between

  int count() const { return static_cast<int>(table.empty() ? highest - lowest + 1 : std::ssize(table)); }
  float at(int index) const { return table.empty() ? lowest + static_cast<float>(index) : table[index]; }
  int nearest(float value) const {
    if (table.empty()) return static_cast<int>(nearest_integer(value, lowest, highest) - lowest);
    int index = 0;
    for (size_t i = 1; i < table.size(); ++i) index += 2 * value > table[i - 1] + table[i];
    return index;
  }
};

// A weight is scale * level - offset.
struct Grid {
  float scale = 0, offset = 0;

  float level_of(float weight) const { return (weight + offset) * inverse_or_zero(scale); }
  float weight_of(float level) const { return scale * level - offset; }
};

// One group's weights, and what a squared error costs in each.
class WeightGroup {
 public:
  static constexpr int kMostWeights = 32;

  WeightGroup() = default;
  // `count` is 16 or 32. `importance` may be null.
  WeightGroup(const float* weights, const float* importance, int count);

  float extreme() const { return high_ > -low_ ? high_ : low_; }
  // With each weight rounded to the nearest value.
  float error(const Levels& levels, Grid grid) const;
  // These try several ranges, fit a grid to each one's levels by least squares, and keep the best.
  float fit_scale(const Levels& levels) const;
  Grid fit_scale_and_offset(const Levels& levels, bool allows_negative_offset) const;

 private:
  struct Sums;
  Sums sums(const Levels& levels, Grid grid) const;

  alignas(16) float weights_[kMostWeights] = {}, costs_[kMostWeights] = {};
  int count_ = 0;
  float low_ = 0, high_ = 0;
};

}  // namespace lathe
