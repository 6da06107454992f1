#pragma once

#include <cstdint>

// The rounding of an int8 KV cache. Each head of each token has one f32 scale. Keys have a few very large
// columns, which would take all of the codes' range, so they are first rotated by a Hadamard matrix. No step
// can be fused or reordered, so every backend gets the same codes.
namespace lathe {

// A head is rotated in blocks of the largest power of two that divides its width.
constexpr int64_t hadamard_size(int64_t width) { return width & -width; }

// The fast Walsh-Hadamard transform, in place. It is not normalised: it multiplies dot products by
// hadamard_size(), and so does doing it twice to the values.
constexpr void hadamard(float* x, int64_t width) {
  const auto butterfly = [](float& a, float& b) {
    const float sum = a + b;
    b = a - b;
    a = sum;
  };
  const int64_t size = hadamard_size(width);
  // The first two rounds together, so that the other loops are long enough for vectors.
  for (int64_t i = 0; size >= 4 && i < width; i += 4) {
    butterfly(x[i], x[i + 1]);
    butterfly(x[i + 2], x[i + 3]);
    butterfly(x[i], x[i + 2]);
    butterfly(x[i + 1], x[i + 3]);
  }
  for (int64_t half = size >= 4 ? 4 : 1; half < size; half *= 2) {
    for (int64_t first = 0; first < width; first += 2 * half) {
      for (int64_t i = first; i < first + half; ++i) butterfly(x[i], x[i + half]);
    }
  }
}

// Writes a code for each value, `stride` bytes apart, and returns their scale. A head that is not finite gets
// a scale that is not either.
constexpr float quantize_head(const float* x, int64_t width, int8_t* codes, int64_t stride) {
  constexpr float kRounder = 0x1.8p23f;  // adding it rounds to the nearest integer, ties to even
  float largest = 0;
  bool is_finite = true;
  for (int64_t i = 0; i < width; ++i) {
    const float size = x[i] < -x[i] ? -x[i] : x[i];
    largest = size > largest ? size : largest;
    is_finite &= size <= 0x1.fffffep127f;
  }
  const float scale = is_finite ? largest / 127 : __builtin_nanf("");
  const bool has_codes = scale >= 0x1p-126f;
  for (int64_t i = 0; i < width; ++i)
    codes[i * stride] = static_cast<int8_t>(has_codes ? x[i] / scale + kRounder - kRounder : 0);
  return scale;
}

}  // namespace lathe
