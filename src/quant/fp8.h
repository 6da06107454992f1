#pragma once

#include <bit>
#include <cstdint>

#include "core/dtype.h"

// The two FP8 formats. E4M3 has no infinity and one NaN of each sign; E5M2 is the upper byte of an fp16.
namespace lathe {

constexpr bool is_fp8(DType type) { return type == DType::e4m3 || type == DType::e5m2; }

// The compute dtype of the matmuls that do not run in FP8.
constexpr DType outside_fp8(DType compute_dtype) {
  return is_fp8(compute_dtype) ? DType::bf16 : compute_dtype;
}

constexpr float largest_fp8(DType type) { return type == DType::e4m3 ? 448 : 57344; }

// Rounds to nearest, ties to even. What is too large, infinity included, becomes the largest finite value.
inline uint8_t float_to_fp8(DType type, float value) {
  const uint32_t dropped = type == DType::e4m3 ? 20 : 21, bias = type == DType::e4m3 ? 7 : 15;
  const uint32_t sign = std::bit_cast<uint32_t>(value) >> 31 << 7,
                 largest = std::bit_cast<uint32_t>(largest_fp8(type));
  uint32_t bits = std::bit_cast<uint32_t>(value) & 0x7fffffff;
  if (bits > 0x7f800000) return sign | 0x7f;
  bits = bits < largest ? bits : largest;
  if (bits < (128 - bias) << 23) {
    // The last bit of this float is worth the smallest subnormal, so adding it does the rounding.
    const uint32_t rounder = (128 - bias + dropped) << 23;
    return sign |
           (std::bit_cast<uint32_t>(std::bit_cast<float>(bits) + std::bit_cast<float>(rounder)) - rounder);
  }
  bits -= (127 - bias) << 23;
  return sign | (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

inline float fp8_to_float(DType type, uint8_t code) {
  if (type == DType::e5m2) return f16_to_float(code << 8);
  const int magnitude = code & 0x7f;
  return 256 * f16_to_float((code & 0x80) << 8 | (magnitude == 0x7f ? 0x7e00 : magnitude << 7));
}

// Per-tensor scaling. A tensor is multiplied by `to_codes` before it is rounded, and its codes' values by
// `to_values` when read.
struct Fp8Scale {
  float to_codes, to_values;

  // `amax` is the tensor's largest magnitude, NaNs aside. Saturation must not hide an infinity, so a tensor
  // that holds one reads as NaN.
  constexpr Fp8Scale(DType type, float amax) {
    const bool finite = amax <= 0x1.fffffep127f;
    const float filling = amax > 0 && finite ? largest_fp8(type) / amax : 1;
    to_codes = filling < 0x1p126f ? filling : 0x1p126f;
    to_values = finite ? 1 / to_codes : amax * 0;
  }
};

}  // namespace lathe
