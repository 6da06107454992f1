#pragma once

#include <cstdint>

#include "core/tensor.h"

// Block quantization of weights to int8 and int4. Each row is cut into blocks of kBlockWidth columns, so the
// width is a multiple of that. An element is its integer code times its block's f16 scale, which is exact in
// f32. A block's scale and codes are the bytes of one block of GGUF's Q8_0 or Q4_0.
//
// Such a weight is frozen, and may be the table of EmbeddingOp and the weight of LinearOp, LinearBackwardOp
// and LinearCrossEntropyOp. They mean what they mean on an f32 weight of those values, with two freedoms:
// - A matmul need not round its operands to the op's compute dtype.
// - x * weight^T may instead round each block of x to a multiple of its largest magnitude over 127. That
//   moves a result by at most the sum, over blocks, of max|x| / 254 * sum|weight|.
// DeriveOp makes the same scales and codes on every backend.
//
// What is constexpr here serves CUDA kernels too. `T` is float or a vector of floats, a block in each lane.
// The functions are static, so that a copy built for one instruction set is never linked into another's code.
namespace lathe {

constexpr int64_t kBlockWidth = 32;

static constexpr bool is_quantized(DType type) { return type == DType::int8 || type == DType::int4; }
// Those, or a format of block_format.h.
static constexpr bool has_blocks(DType type) { return is_quantized(type) || type == DType::blocks; }

// int8 codes are signed bytes, from -127 to 127. int4 codes run from -8 to 7 and are stored plus 8: column j
// of the block in the low half of byte j, and column j + 16 in the high half.
static constexpr int64_t code_bytes(DType type) { return type == DType::int8 ? 32 : 16; }

static constexpr int code_at(DType type, const uint8_t* codes, int column) {
  if (type == DType::int8) return static_cast<int8_t>(codes[column]);
  return (column < 16 ? codes[column] & 15 : codes[column - 16] >> 4) - 8;
}

// The size of a weight of any type but DType::blocks, in the plain layout.
static constexpr int64_t plain_bytes(int64_t rows, int64_t cols, DType type) {
  return is_quantized(type) ? rows * (cols / kBlockWidth) * (code_bytes(type) + 2)
                            : rows * cols * size_of(type);
}

// The plain layout: the codes of all blocks, row by row, and then their scales in the same order. Such a
// Tensor is dense, and its address(), row_range() and col_range() do not apply.
struct BlockMatrix {
  uint8_t* all_codes;
  uint16_t* all_scales;
  int64_t row_blocks;
  DType type;

  explicit BlockMatrix(const Tensor& plain)
      : all_codes(static_cast<uint8_t*>(plain.data)),
        all_scales(static_cast<uint16_t*>(plain.data) +
                   plain.size() / kBlockWidth * code_bytes(plain.dtype) / 2),
        row_blocks(plain.cols / kBlockWidth),
        type(plain.dtype) {}

  constexpr uint8_t* codes(int64_t row, int64_t block) const {
    return all_codes + (row * row_blocks + block) * code_bytes(type);
  }
  constexpr uint16_t& scale(int64_t row, int64_t block) const { return all_scales[row * row_blocks + block]; }
};

// Ties go to even. The bounds come first, which also keeps a compiler from fusing a multiplication into the
// sum.
template <class T>
static constexpr T nearest_integer(T value, float lowest, float highest) {
  constexpr float kRounder = 0x1.8p23f;  // a sum with it has no fraction
  value = value > lowest ? value : T{} + lowest;
  value = value < highest ? value : T{} + highest;
  return (value + kRounder) - kRounder;
}

template <DType kType, class T>
static constexpr T nearest_code(T value, T inverse_scale) {
  return kType == DType::int8 ? nearest_integer(value * inverse_scale, -127, 127)
                              : nearest_integer(value * inverse_scale, -8, 7);
}

template <class T>
static constexpr T inverse_or_zero(T scale) {
  return scale == T{} ? T{} : 1.0f / scale;
}

// `extreme`, the value of largest magnitude, goes to the negative side, which has one code more. This maps it
// to each of the codes -7, -7.5 ... -9, fits a scale to the codes of each try by least squares, and keeps the
// best. Errors in large values count up to five times, which gave a lower perplexity. The values are first
// rounded to whole units, so that every sum is exact and all compilers and devices choose alike.
template <class T>
static constexpr T fit_int4_scale(const T* values, T extreme) {
  constexpr float kUnits = 1024;
  const T unit = extreme / -kUnits, inverse = inverse_or_zero(unit);
  T units[kBlockWidth] = {}, weights[kBlockWidth] = {};
  for (int i = 0; i < kBlockWidth; ++i) {
    units[i] = nearest_integer(values[i] * inverse, -kUnits, kUnits);
    weights[i] = 8.0f + nearest_integer(units[i] * units[i] * (32 / (kUnits * kUnits)), 0, 32);
  }
  T best_scale{}, best_improvement{};
  for (int halves = 14; halves <= 18; ++halves) {
    const T codes_per_unit = T{} + static_cast<float>(halves) / (2 * kUnits);
    T cross{}, square{};
    for (int i = 0; i < kBlockWidth; ++i) {
      const T code = nearest_code<DType::int4>(units[i], codes_per_unit), weighted = weights[i] * code;
      cross += weighted * units[i];
      square += weighted * code;
    }
    // The improvement is how far the squared error falls below that of a block of zeros.
    const T scale = cross * inverse_or_zero(square), improvement = scale * cross;
    best_scale = improvement > best_improvement ? scale : best_scale;
    best_improvement = improvement > best_improvement ? improvement : best_improvement;
  }
  return best_scale * unit;
}

// The scale for a block's values, for the caller to round to f16. It is NaN unless they are all finite.
template <DType kType, class T>
static constexpr T choose_scale(const T* values) {
  T high{}, low{}, nan_or_zero{};
  for (int i = 0; i < kBlockWidth; ++i) {
    high = values[i] > high ? values[i] : high;
    low = values[i] < low ? values[i] : low;
    nan_or_zero += values[i] * 0.0f;
  }
  if constexpr (kType == DType::int8) return (high > -low ? high : -low) / 127.0f + nan_or_zero;
  return fit_int4_scale(values, high > -low ? high : low) + nan_or_zero;
}

// A block's codes, given its scale as rounded to f16.
template <DType kType>
static constexpr void encode_block(const float* values, float scale, uint8_t* codes) {
  const float inverse = inverse_or_zero(scale);
  for (int i = 0; i < code_bytes(kType); ++i) {
    int code = static_cast<int>(nearest_code<kType>(values[i], inverse));
    if constexpr (kType == DType::int4)
      code = code + 8 + 16 * (static_cast<int>(nearest_code<kType>(values[i + 16], inverse)) + 8);
    codes[i] = static_cast<uint8_t>(code);
  }
}

// One row from and to f32, in host memory.
void encode_row(const BlockMatrix& matrix, int64_t row, const float* values);
void decode_row(const BlockMatrix& matrix, int64_t row, float* values);

}  // namespace lathe
