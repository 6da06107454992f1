#pragma once

#include "ops/casts.h"
#include "ops/operands.h"
#include "ops/weights.h"
#include "quant/fp8.h"

// What every backend agrees on about FP8 operands.
namespace lathe {

// The tensor cores sum in steps of this many terms, so widths are multiples of it, and so are the token
// counts that a weight's gradient sums over.
constexpr int64_t kFp8Multiple = 16;

// The one form of an FP8 weight holds its cast, the transpose and the scale, so that they cannot disagree.
constexpr Form kFp8Weight{DType::e4m3, Layout::packed};

constexpr int64_t fp8_weight_bytes(int64_t rows, int64_t cols) { return 2 * rows * cols + 256; }

inline Fp8<Tensor> fp8_parts(const Tensor& weight) {
  auto* bytes = static_cast<std::byte*>(weight.data);
  return {Tensor::dense(bytes, weight.rows, weight.cols, weight.dtype),
          Tensor::dense(bytes + weight.size(), weight.cols, weight.rows, weight.dtype),
          Tensor::dense(bytes + 2 * weight.size(), 1, 1)};
}

inline DType format_of(const Fp8<Tensor>& matrix) {
  return (matrix.cast ? matrix.cast : matrix.transposed).dtype;
}

// The part of a transpose that `rows` rows and their padding fill.
inline Tensor filled_transpose(const Fp8<Tensor>& matrix, int64_t rows) {
  return matrix.transposed.col_range(0, round_up(rows, kFp8Multiple));
}

// The operand that a CastingOp casts.
template <class Kind, class T>
T result_of(const OperandsOf<Kind, T>& operands) {
  size_t last = kOperandCount<Kind> - 1;
  while (kOperandInfo<Kind>[last].access != Access::write) --last;
  return as_list<Kind, T>(operands)[last];
}

}  // namespace lathe
