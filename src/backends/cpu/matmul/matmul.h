#pragma once

#include <functional>

#include "backends/cpu/context.h"

// Multithreaded matmul (GEMM).
namespace lathe::cpu {

// The columns of a result that a task takes. A multiple of every panel's width.
constexpr int64_t kBlockCols = 64;

// Up to this many rows a matmul is memory-bound, and prefetching the next panels would only compete with
// reading the current ones.
constexpr int64_t kFewRows = 6;

// The size of one panel of a B with `k` rows.
int64_t panel_bytes(const VectorKernels& simd, int64_t k, DType dtype);
PanelFormat panel_format(DType dtype);

// A row stride of an odd number of cache lines, so that rows do not fall on the same cache sets.
constexpr int64_t padded_stride(int64_t words) { return (ceil_div(words, 16) | 1) * 16; }

// A matrix, or its transpose.
struct MatmulOperand {
  Tensor matrix;
  bool transposed = false;
  int64_t whole_rows = 0;  // of the packed weight of which `matrix` is some rows, if it is

  int64_t rows() const { return transposed ? matrix.cols : matrix.rows; }
  int64_t cols() const { return transposed ? matrix.rows : matrix.cols; }
  // Whether it is already packed for use as B in this orientation.
  bool is_prepacked() const {
    return matrix.layout == (transposed ? Layout::packed : Layout::packed_transposed);
  }
};

// Some rows of a float weight in any layout. `first` is a multiple of kBlockCols.
MatmulOperand weight_rows(const VectorKernels& simd, const MatmulOperand& weight, int64_t first,
                          int64_t count);

// Rows [row, row + rows) and columns [col, col + cols) of a result.
struct Block {
  int64_t row, rows, col, cols;
};

struct MatmulOptions {
  DType compute_dtype = DType::f32;
  bool accumulate = false;
  void* workspace = nullptr;  // for weight_matmul() alone
  // Runs on each finished block while it is still in cache.
  std::function<void(const Block&, int thread)> epilogue;
};

// result = a * b. `a` is f32, or bf16 if that is the compute dtype and it is not transposed. `b` is a weight
// packed for this use, or else is packed here part by part: a plain matrix, or a bf16 weight that is packed
// for the forward pass.
void matmul(Context& c, const Tensor& result, const MatmulOperand& a, const MatmulOperand& b,
            const MatmulOptions& options);

// On the calling thread, for small matrices, neither of them packed. They are f32, or `b` is bf16 with its
// rows interleaved in pairs.
inline void matmul_serial(const VectorKernels& simd, const Tensor& result, const MatmulOperand& a,
                          const Tensor& b, bool accumulate, const PrefetchHint& prefetch = {}) {
  const int64_t stride = a.matrix.stride;
  simd.matmul({a.matrix.data, a.transposed ? 1 : stride, a.transposed ? stride : 1, b.data, b.stride * 4,
               simd.panel_width * 4, result.row(0), result.stride, result.rows, result.cols, b.rows,
               accumulate, b.dtype == DType::f32 ? PanelFormat::f32 : PanelFormat::bf16, prefetch});
}

// result = scale * a * b^T, on the calling thread, for a few columns.
inline void dot_rows_serial(const VectorKernels& simd, const Tensor& result, const Tensor& a, const Tensor& b,
                            float scale) {
  simd.dot_rows(a.row(0), a.stride, b.row(0), b.stride, result.row(0), result.stride, a.rows, b.rows, a.cols,
                scale);
}

}  // namespace lathe::cpu
