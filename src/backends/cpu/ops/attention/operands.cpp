#include "backends/cpu/ops/attention/operands.h"

#include <algorithm>

#include "backends/cpu/backend.h"

namespace lathe::cpu {

DType operand_type(const VectorKernels& simd, const AttentionOp& op) {
  // The vector units of Xeons with AMX multiply bf16 at about half of their f32 rate. That concerns only the
  // CPU's own kernels, and not a table that emulates bf16.
  static const VectorKernels* const kSlowInBf16 = has_amx() ? instruction_sets().front() : nullptr;
  const bool is_faster = simd.native_bf16 && &simd != kSlowInBf16;
  return is_faster && op.compute_dtype == DType::bf16 && op.heads.width % 2 == 0 ? DType::bf16 : DType::f32;
}

void pack_as_rows(const VectorKernels& simd, const Tensor& from, const Tensor& to, int64_t first) {
  if (to.dtype == DType::f32) {
    for (int64_t i = 0; i < from.rows; ++i) std::copy_n(from.row(i), from.cols, to.row(first + i));
    return;
  }
  const int64_t odd = first % 2;  // the first row then completes a pair
  if (odd) {
    uint16_t* pairs = to.row<uint16_t>(first - 1);
    const float* row = from.row(0);
    for (int64_t j = 0; j < from.cols; ++j) pairs[2 * j + 1] = float_to_bf16(row[j]);
  }
  simd.pair_rows(from.row(odd), from.stride, from.rows - odd, from.cols, to.address(first + odd, 0),
                 to.stride);
}

void pack_as_columns(const VectorKernels& simd, const Tensor& from, const Tensor& to, int64_t first,
                     void* buffer) {
  if (to.dtype == DType::f32)
    return simd.transpose(from.data, from.stride, from.rows, from.cols, to.row(0) + first, to.stride);
  for (int64_t i = 0; i < from.rows; ++i)
    simd.narrow_to_bf16(from.row(i), from.cols, static_cast<uint16_t*>(buffer) + i * from.cols);
  simd.transpose(buffer, from.cols / 2, from.rows, from.cols / 2, to.address(0, 2 * first), to.stride);
}

}  // namespace lathe::cpu
