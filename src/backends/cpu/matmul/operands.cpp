#include "backends/cpu/matmul/operands.h"

#include <cstring>

namespace lathe::cpu {
namespace {

// The panels of a packed weight, as it is stored.
Panels stored_panels(const VectorKernels& simd, const MatmulOperand& weight) {
  const Tensor& matrix = weight.matrix;
  const int64_t depth =
      matrix.layout == Layout::packed ? matrix.cols : std::max(matrix.rows, weight.whole_rows);
  return {static_cast<char*>(matrix.data), panel_bytes(simd, depth, matrix.dtype), matrix.dtype};
}

}  // namespace

int64_t panel_bytes(const VectorKernels& simd, int64_t k, DType dtype) {
  return simd.panel_width * (dtype == DType::bf16 ? round_up(k, 2) : k) * size_of(dtype);
}

PanelFormat panel_format(DType dtype) {
  return dtype == DType::f32 ? PanelFormat::f32 : dtype == DType::f16 ? PanelFormat::f16 : PanelFormat::bf16;
}

MatmulOperand weight_rows(const VectorKernels& simd, const MatmulOperand& weight, int64_t first,
                          int64_t count) {
  Tensor part = weight.matrix;
  if (part.layout == Layout::plain) return {part.row_range(first, count), weight.transposed};
  part.data =
      static_cast<char*>(part.data) +
      (part.layout == Layout::packed ? first / simd.panel_width * panel_bytes(simd, part.cols, part.dtype)
                                     : panel_bytes(simd, first, part.dtype));
  part.rows = count;
  return {part, weight.transposed, weight.matrix.rows};
}

Panels pack_right(Context& c, const MatmulOperand& b, const Block& part, DType compute_dtype) {
  const Tensor& matrix = b.matrix;
  if (b.is_prepacked()) return stored_panels(c.simd, b).from(c.simd, part.row, part.col);
  const bool transposes = matrix.layout != Layout::plain;
  const DType dtype = transposes ? matrix.dtype : compute_dtype;
  const int64_t stride = panel_bytes(c.simd, part.rows, dtype);
  const Panels panels{
      reinterpret_cast<char*>(c.right_scratch(ceil_div(part.cols, c.simd.panel_width) * stride / 4)), stride,
      dtype};
  // Each task reads 64 rows of the matrix, and whole ones unless that leaves threads without tasks.
  const int64_t rows = b.transposed ? part.cols : part.rows, cols = b.transposed ? part.rows : part.cols;
  const int64_t strips = ceil_div(rows, 64),
                width = round_up(ceil_div(cols, ceil_div(2 * c.thread_count(), strips)), kBlockCols),
                per_strip = ceil_div(cols, width);
  c.for_ranges(strips * per_strip, 1, [&](int64_t task, int64_t, int) {
    const int64_t top = task / per_strip * 64, left = task % per_strip * width;
    const int64_t height = std::min<int64_t>(64, rows - top), length = std::min(width, cols - left);
    const Block own = b.transposed ? Block{left, length, top, height} : Block{top, height, left, length};
    const int64_t row = part.row + own.row, col = part.col + own.col;
    char* to = panels.from(c.simd, own.row, own.col).first;
    if (transposes) {
      const Panels source = stored_panels(c.simd, b).from(c.simd, col, 0);
      return c.simd.transpose_panels({source.first, source.stride, row, own.rows, own.cols, to, stride});
    }
    c.simd.pack({b.transposed ? matrix.address(col, row) : matrix.address(row, col), matrix.dtype,
                 b.transposed ? 1 : matrix.stride, b.transposed ? matrix.stride : 1, own.rows, own.cols, to,
                 stride, panel_format(compute_dtype)});
  });
  return panels;
}

Panels widened(Context& c, int thread, const Panels& panels, int64_t rows, int64_t cols) {
  const int64_t count = ceil_div(cols, c.simd.panel_width), floats = round_up(rows, 2) * c.simd.panel_width;
  float* copy = c.scratch(thread, count * floats);
  for (int64_t i = 0; i < count; ++i)
    c.simd.widen_panel(panels.first + i * panels.stride, rows, copy + i * floats);
  return {reinterpret_cast<char*>(copy), floats * 4, DType::f32};
}

void round_row(const VectorKernels& simd, const float* from, int64_t count, DType compute_dtype, float* to) {
  if (compute_dtype == DType::f32) return simd.widen(from, DType::f32, count, to);
  if (compute_dtype == DType::f16) return simd.round_to_f16(from, count, to);
  to[(count - 1) / 2] = 0;
  simd.narrow_to_bf16(from, count, to);
}

Tensor pack_left(Context& c, int thread, const MatmulOperand& a, const Block& part, DType compute_dtype) {
  if (!a.transposed && compute_dtype == DType::f32)
    return a.matrix.row_range(part.row, part.rows).col_range(part.col, part.cols);
  const bool is_rounded = a.matrix.dtype == DType::bf16;
  // A stride of 2 KiB would put a tile's rows on the same cache sets.
  if (is_rounded && !c.library && part.cols % 2 == 0 && a.matrix.stride % 2 == 0 &&
      a.matrix.stride % 1024 != 0)
    return {a.matrix.address(part.row, part.col), part.rows, part.cols / 2, a.matrix.stride / 2};
  const VectorKernels& simd = c.simd;
  const int64_t count = ceil_div(part.cols, values_in_word(compute_dtype));
  const int64_t stride = c.library ? count : padded_stride(count);  // oneDNN reads dense rows only
  const Tensor words{c.left_scratch(thread, part.rows * stride), part.rows, count, stride};
  if (is_rounded) {
    for (int64_t i = 0; i < part.rows; ++i) {
      words.row(i)[count - 1] = 0;
      std::memcpy(words.row(i), a.matrix.address(part.row + i, part.col), part.cols * 2);
    }
    return words;
  }
  if (a.transposed) {
    const float* from = a.matrix.row(part.col) + part.row;
    if (compute_dtype == DType::bf16) {
      simd.transpose_to_bf16(from, a.matrix.stride, part.cols, part.rows, words.data, stride);
      return words;
    }
    simd.transpose(from, a.matrix.stride, part.cols, part.rows, words.data, stride);
  }
  for (int64_t i = 0; i < part.rows && compute_dtype != DType::f32; ++i) {
    const float* from = a.transposed ? words.row(i) : a.matrix.row(part.row + i) + part.col;
    round_row(simd, from, part.cols, compute_dtype, words.row(i));
  }
  return words;
}

}  // namespace lathe::cpu
