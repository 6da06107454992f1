#pragma once

#include "backends/cpu/matmul/matmul.h"

// Brings parts of a product's factors into the forms that the tiles read.
namespace lathe::cpu {

constexpr int64_t values_in_word(DType compute_dtype) { return compute_dtype == DType::bf16 ? 2 : 1; }

// Some rows and columns of the right factor, packed.
struct Panels {
  char* first;
  int64_t stride;  // bytes from one to the next
  DType dtype;

  Panels from(const VectorKernels& simd, int64_t row, int64_t col) const {
    return {first + col / simd.panel_width * stride + panel_bytes(simd, row, dtype), stride, dtype};
  }
};

// b[part], where it lies in a packed weight, or else packed by all threads into the context's scratch.
Panels panels_of(Context& c, const Factor& b, const Block& part, DType compute_dtype);

// An f32 copy of bf16 panels, in the thread's scratch.
Panels widened(Context& c, int thread, const Panels& panels, int64_t rows, int64_t cols);

// a[part] as rows of 32-bit words: one f32 each, or two bf16. A copy is the thread's own, so it stays in its
// cache.
Tensor left_words(Context& c, int thread, const Factor& a, const Block& part, DType compute_dtype);

}  // namespace lathe::cpu
