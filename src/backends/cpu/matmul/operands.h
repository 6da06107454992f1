#pragma once

#include "backends/cpu/matmul/matmul.h"

// Packs parts of a matmul's operands into the layouts that the microkernels read.
namespace lathe::cpu {

// Cache blocking, as in BLIS. A task multiplies some rows of A by a block of B that stays in L2 (at most 192
// KiB). Six rows of A at a time stay in L1 (at most 18 KiB).
constexpr int64_t kBlockWords = 768;
// A pass covers as many blocks of k as keep a task's rows of A in L2.
constexpr int64_t kLeftWords = 128 << 10;
// From this many rows on, widening a block of bf16 weights once costs less than widening it in every tile.
constexpr int64_t kWidenRows = 48;

// Cuts [0, total) into equal chunks of at most `largest`, each a multiple of `unit`.
constexpr int64_t even_chunk(int64_t total, int64_t largest, int64_t unit) {
  return round_up(ceil_div(total, ceil_div(total, largest)), unit);
}

constexpr int64_t values_in_word(DType compute_dtype) { return compute_dtype == DType::bf16 ? 2 : 1; }

// How much of k one block covers. This alone decides the order of a sum, so it must not depend on the rows.
int64_t block_depth(const Context& c, const MatmulOperand& b, DType compute_dtype);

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

// One row of A as 32-bit words. `to` may be `from`, unless the compute dtype is bf16.
void round_row(const VectorKernels& simd, const float* from, int64_t count, DType compute_dtype, float* to);

// a[part] as rows of 32-bit words: one f32 each, or two bf16. A copy is the thread's own, so it stays in its
// cache.
Tensor pack_left(Context& c, int thread, const MatmulOperand& a, const Block& part, DType compute_dtype);

}  // namespace lathe::cpu
