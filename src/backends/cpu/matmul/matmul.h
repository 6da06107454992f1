#pragma once

#include <functional>

#include "backends/cpu/context.h"

// Matrix products on all threads.
namespace lathe::cpu {

// The columns of a result that a task takes. A multiple of every panel's width.
constexpr int64_t kBlockCols = 64;

// Up to here a product waits for memory, and fetching the next panels would only compete with these.
constexpr int64_t kFewRows = 6;

// The size of one panel of a right factor with `k` rows.
int64_t panel_bytes(const VectorKernels& simd, int64_t k, DType dtype);
PanelFormat panel_format(DType dtype);

// A row stride of an odd number of cache lines, so that rows do not fall on the same cache sets.
constexpr int64_t padded_stride(int64_t words) { return (ceil_div(words, 16) | 1) * 16; }

// A matrix, or its transpose.
struct Factor {
  Tensor matrix;
  bool transposed = false;

  int64_t rows() const { return transposed ? matrix.cols : matrix.rows; }
  int64_t cols() const { return transposed ? matrix.rows : matrix.cols; }
  // Whether it is packed as the right factor that it is here.
  bool is_ready() const { return matrix.layout == (transposed ? Layout::packed : Layout::packed_transposed); }
};

// Rows [row, row + rows) and columns [col, col + cols) of a result.
struct Block {
  int64_t row, rows, col, cols;
};

struct ProductOptions {
  DType compute_dtype = DType::f32;
  bool accumulate = false;
  void* workspace = nullptr;  // for multiply_by_weight() alone
  // Called on each finished block while it is still in cache.
  std::function<void(const Block&, int thread)> finish;
};

// result = a * b. `a` is f32. `b` is a weight packed for this use, or else is packed here part by part: a
// plain matrix, or a bf16 weight that is packed for the forward product.
void multiply(Context& c, const Tensor& result, const Factor& a, const Factor& b,
              const ProductOptions& options);

// On the calling thread, for small matrices, neither of them packed. They are f32, or `b` is bf16 with its
// rows interleaved in pairs.
inline void multiply_here(const VectorKernels& simd, const Tensor& result, const Factor& a, const Tensor& b,
                          bool accumulate, const Upcoming& upcoming = {}) {
  const int64_t stride = a.matrix.stride;
  simd.multiply({a.matrix.data, a.transposed ? 1 : stride, a.transposed ? stride : 1, b.data, b.stride * 4,
                 simd.panel_width * 4, result.row(0), result.stride, result.rows, result.cols, b.rows,
                 accumulate, b.dtype == DType::f32 ? PanelFormat::f32 : PanelFormat::bf16, upcoming});
}

// result = scale * a * b^T, on the calling thread, for a few columns.
inline void dot_rows_here(const VectorKernels& simd, const Tensor& result, const Tensor& a, const Tensor& b,
                          float scale) {
  simd.dot_rows(a.row(0), a.stride, b.row(0), b.stride, result.row(0), result.stride, a.rows, b.rows, a.cols,
                scale);
}

}  // namespace lathe::cpu
