#include "quant/encode/scales.h"

#include <array>
#include <cmath>
#include <cstring>

#include "core/dtype.h"

namespace lathe {
namespace {

// Returns the value as it is stored.
float put_f16(float value, uint8_t* to) {
  const uint16_t bits = float_to_f16(value);
  std::memcpy(to, &bits, sizeof bits);
  return f16_to_float(bits);
}

// The same for the unit of a block's scales. It is rounded away from zero, because f16 is coarse for the
// smallest numbers, and the largest multiple must still reach its group's scale.
float put_unit(float unit, uint8_t* to) {
  uint16_t bits = float_to_f16(unit);
  if (std::abs(f16_to_float(bits)) < std::abs(unit)) ++bits;
  return put_f16(f16_to_float(bits), to);
}

// The multiples of `unit` on either side of `value`, from `lowest` to `highest`.
std::array<int, 2> multiples_around(float value, float unit, float lowest, float highest) {
  const float below = std::clamp(std::floor(value * inverse_or_zero(unit)), lowest, highest - 1);
  return {static_cast<int>(below), static_cast<int>(below) + 1};
}

// For blocks whose groups have signed multiples of one f16 unit, from -`range` to `range` - 1.
std::array<int, 16> fit_signed_multiples(WeightGroups groups, const Levels& levels, float range,
                                         uint8_t* unit_bytes) {
  std::array<float, 16> scales{};
  for (size_t g = 0; g < groups.size(); ++g) scales[g] = groups[g].fit_scale(levels);
  const auto [low, high] = std::ranges::minmax(scales);
  const float unit = put_unit((high > -low ? high : low) / -range, unit_bytes);
  std::array<int, 16> multiples{};
  for (size_t g = 0; g < groups.size(); ++g) {
    const auto error = [&](int multiple) {
      return groups[g].error(levels, {unit * static_cast<float>(multiple)});
    };
    const auto [below, above] = multiples_around(scales[g], unit, -range, range - 1);
    multiples[g] = error(below) <= error(above) ? below : above;
  }
  return multiples;
}

}  // namespace

void fit_largest(WeightGroups groups, const Levels& levels, uint8_t* block) {
  put_f16(std::abs(groups[0].extreme()) / levels.highest, block);
}

void fit_one_scale(WeightGroups groups, const Levels& levels, uint8_t* block) {
  put_f16(groups[0].fit_scale(levels), block);
}

void fit_scale_and_minimum(WeightGroups groups, const Levels& levels, uint8_t* block) {
  const Grid grid = groups[0].fit_scale_and_offset(levels, /*allows_negative_offset=*/true);
  put_f16(grid.scale, block);
  put_f16(-grid.offset, block + 2);
}

void fit_k_scales(WeightGroups groups, const Levels& levels, uint8_t* block) {
  constexpr float kMost = 63;
  std::array<Grid, 8> grids;
  Grid largest;
  for (int g = 0; g < 8; ++g) {
    grids[g] = groups[g].fit_scale_and_offset(levels, /*allows_negative_offset=*/false);
    largest = {std::max(largest.scale, grids[g].scale), std::max(largest.offset, grids[g].offset)};
  }
  const Grid unit{put_unit(largest.scale / kMost, block), put_unit(largest.offset / kMost, block + 2)};
  uint8_t* packed = block + 4;
  for (int g = 0; g < 8; ++g) {
    int scale = 0, offset = 0;
    float least = INFINITY;
    for (const int s : multiples_around(grids[g].scale, unit.scale, 0, kMost)) {
      // The offset follows the scale, so that the middle of the range stays where it was.
      const float rounded = unit.scale * static_cast<float>(s);
      const float centred = grids[g].offset + (rounded - grids[g].scale) * levels.highest / 2;
      for (const int o : multiples_around(centred, unit.offset, 0, kMost)) {
        const float error = groups[g].error(levels, {rounded, unit.offset * static_cast<float>(o)});
        if (error >= least) continue;
        least = error;
        scale = s;
        offset = o;
      }
    }
    if (g < 4) {
      packed[g] = scale;
      packed[g + 4] = offset;
    } else {
      packed[g + 4] = (scale & 15) | offset << 4;
      packed[g - 4] |= scale >> 4 << 6;
      packed[g] |= offset >> 4 << 6;
    }
  }
}

void fit_q6_k_scales(WeightGroups groups, const Levels& levels, uint8_t* block) {
  const std::array<int, 16> multiples = fit_signed_multiples(groups, levels, 128, block + 208);
  for (int g = 0; g < 16; ++g) block[192 + g] = static_cast<uint8_t>(multiples[g]);
}

void fit_iq4_xs_scales(WeightGroups groups, const Levels& levels, uint8_t* block) {
  const std::array<int, 16> multiples = fit_signed_multiples(groups, levels, 32, block);
  std::fill_n(block + 2, 6, 0);
  for (int g = 0; g < 8; ++g) {
    const int stored = multiples[g] + 32;
    block[2 + g / 4] |= stored >> 4 << (g % 4 * 2);
    block[4 + g / 2] |= (stored & 15) << (g % 2 * 4);
  }
}

void fit_exponent(WeightGroups groups, const Levels& levels, uint8_t* block) {
  constexpr int kBias = 128;
  int above = 0;  // the lowest power of two at which the levels reach the extreme
  std::frexp(groups[0].extreme() / levels.highest, &above);
  above = std::max(above, 2 - kBias + 1);
  const auto error = [&](int exponent) { return groups[0].error(levels, {std::ldexp(1.0f, exponent)}); };
  block[0] = kBias + (error(above - 1) <= error(above) ? above - 1 : above);
}

}  // namespace lathe
