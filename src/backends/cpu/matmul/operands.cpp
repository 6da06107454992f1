#include "backends/cpu/matmul/operands.h"

namespace lathe::cpu {

int64_t panel_bytes(const VectorKernels& simd, int64_t k, DType dtype) {
  return simd.panel_width * (dtype == DType::bf16 ? round_up(k, 2) : k) * size_of(dtype);
}

PanelFormat panel_format(DType dtype) {
  return dtype == DType::f32 ? PanelFormat::f32 : dtype == DType::f16 ? PanelFormat::f16 : PanelFormat::bf16;
}

Panels pack_right(Context& c, const MatmulOperand& b, const Block& part, DType compute_dtype) {
  const Tensor& matrix = b.matrix;
  const auto held = [&](int64_t depth) {
    return Panels{static_cast<char*>(matrix.data), panel_bytes(c.simd, depth, matrix.dtype), matrix.dtype};
  };
  if (b.is_prepacked()) return held(b.rows()).from(c.simd, part.row, part.col);
  const bool transposes = matrix.layout != Layout::plain;
  const DType dtype = transposes ? matrix.dtype : compute_dtype;
  const int64_t stride = panel_bytes(c.simd, part.rows, dtype);
  const Panels panels{
      reinterpret_cast<char*>(c.right_scratch(ceil_div(part.cols, c.simd.panel_width) * stride / 4)), stride,
      dtype};
  if (transposes) {
    const Panels source = held(b.cols()).from(c.simd, part.col, 0);
    c.for_ranges(part.rows, 64, [&](int64_t begin, int64_t end, int) {
      c.simd.transpose_panels({source.first, source.stride, part.row + begin, end - begin, part.cols,
                               panels.from(c.simd, begin, 0).first, stride});
    });
    return panels;
  }
  // Each task reads whole rows of the matrix.
  c.for_ranges(b.transposed ? part.cols : part.rows, 64, [&](int64_t begin, int64_t end, int) {
    const Block own =
        b.transposed ? Block{0, part.rows, begin, end - begin} : Block{begin, end - begin, 0, part.cols};
    const int64_t row = part.row + own.row, col = part.col + own.col;
    c.simd.pack({b.transposed ? matrix.address(col, row) : matrix.address(row, col), matrix.dtype,
                 b.transposed ? 1 : matrix.stride, b.transposed ? matrix.stride : 1, own.rows, own.cols,
                 panels.from(c.simd, own.row, own.col).first, stride, panel_format(compute_dtype)});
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
  const VectorKernels& simd = c.simd;
  const int64_t count = ceil_div(part.cols, values_in_word(compute_dtype));
  const int64_t stride = c.library ? count : padded_stride(count);  // oneDNN reads dense rows only
  const Tensor words{c.left_scratch(thread, part.rows * stride), part.rows, count, stride};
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
