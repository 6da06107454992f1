#pragma once

#include "backends/cpu/matmul/matmul.h"

// Packs parts of a matmul's operands into the layouts that the microkernels read.
namespace lathe::cpu {

constexpr int64_t values_in_word(DType compute_dtype) { return compute_dtype == DType::bf16 ? 2 : 1; }

// Some rows and columns of B, packed.
struct Panels {
  char* first;
  int64_t stride;  // bytes from one to the next
  DType dtype;

  Panels from(const VectorKernels& simd, int64_t row, int64_t col) const {
    return {first + col / simd.panel_width * stride + panel_bytes(simd, row, dtype), stride, dtype};
  }
};

// b[part], where it lies in a packed weight, or else packed by all threads into the context's scratch.
Panels pack_right(Context& c, const MatmulOperand& b, const Block& part, DType compute_dtype);

// An f32 copy of bf16 panels, in the thread's scratch.
Panels widened(Context& c, int thread, const Panels& panels, int64_t rows, int64_t cols);

// a[part] as rows of 32-bit words: one f32 each, or two bf16. A copy is the thread's own, so it stays in its
// cache.
Tensor pack_left(Context& c, int thread, const MatmulOperand& a, const Block& part, DType compute_dtype);

}  // namespace lathe::cpu
