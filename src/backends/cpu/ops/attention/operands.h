#pragma once

#include "backends/cpu/context.h"
#include "ops/nn/attention.h"

// The operands of attention's matmuls. In bf16, two terms of a sum share a 32-bit word. So a matrix that is
// summed over its rows is "paired": its rows are interleaved in pairs, and its stride counts pairs.
namespace lathe::cpu {

// The compute dtype's bf16 where that is the faster, and else f32.
DType operand_type(const VectorKernels& simd, const AttentionOp& op);

// A dense f32 matrix in `type`. In f32 that is the matrix itself, and else a copy in `buffer`.
inline Tensor rounded(const VectorKernels& simd, const Tensor& x, DType type, void* buffer) {
  if (type == DType::f32) return x;
  simd.narrow_to_bf16(x.row(0), x.size(), buffer);
  return Tensor::dense(buffer, x.rows, x.cols, type);
}

// The same, paired.
inline Tensor paired(const VectorKernels& simd, const Tensor& x, DType type, void* buffer) {
  if (type == DType::f32) return x;
  simd.pair_rows(x.row(0), x.stride, x.rows, x.cols, buffer, x.cols);
  return Tensor::dense(buffer, x.rows, x.cols, type);
}

// Copies `from`, f32 [count, width], to the rows of paired `to` from `first` on.
void pack_as_rows(const VectorKernels& simd, const Tensor& from, const Tensor& to, int64_t first);
// The same to its columns. `buffer` has room for `from`.
void pack_as_columns(const VectorKernels& simd, const Tensor& from, const Tensor& to, int64_t first,
                     void* buffer);

struct TileMatmul {
  bool accumulate = false;
  bool transposes_a = false;  // `a` is then paired
  PrefetchHint prefetch = {};
};

// result = a * b, on the calling thread. `b` is paired, and its rows say how many terms a sum has. If `a` is
// in bf16, so is `b`.
inline void multiply_tile(const VectorKernels& simd, const Tensor& result, const Tensor& a, const Tensor& b,
                          const TileMatmul& how) {
  const bool in_bf16 = a.dtype == DType::bf16;
  const PanelFormat widened = b.dtype == DType::bf16 ? PanelFormat::bf16 : PanelFormat::f32;
  simd.small_matmul({.a = a.data,
                     .a_row = how.transposes_a ? 1 : a.stride / (in_bf16 ? 2 : 1),
                     .a_step = how.transposes_a ? a.stride : 1,
                     .b = b.data,
                     .b_step = b.stride * 4,
                     .b_panel = simd.panel_width * 4,
                     .c = result.row(0),
                     .c_row = result.stride,
                     .m = result.rows,
                     .n = result.cols,
                     .k = b.rows,
                     .accumulate = how.accumulate,
                     .format = in_bf16 ? PanelFormat::bf16_dot : widened,
                     .prefetch = how.prefetch});
}

// Of a dense matrix, or of none.
inline PrefetchHint prefetch_hint(const Tensor& dense) {
  return {dense.data, 0, dense.size() * size_of(dense.dtype)};
}

}  // namespace lathe::cpu
