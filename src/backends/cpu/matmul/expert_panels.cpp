#include "backends/cpu/matmul/expert_panels.h"

#include "backends/cpu/matmul/block_weight.h"
#include "backends/cpu/matmul/quantized_weight.h"

namespace lathe::cpu {

ExpertPanels::ExpertPanels(Context& c, const MatmulOperand& weights, int64_t experts, DType compute_dtype)
    : c_(c),
      weights_(weights),
      out_(weights.matrix.rows / experts),
      in_(weights.matrix.cols),
      compute_dtype_(compute_dtype) {}

// `row` and `col` are those of the packed matrix: the transpose of the weight, unless that is packed
// transposed.
Panels ExpertPanels::in_place(int64_t expert, int64_t row, int64_t col) const {
  const Tensor& stack = weights_.matrix;
  const bool forward = stack.layout == Layout::packed;
  const Panels all{static_cast<char*>(stack.data),
                   panel_bytes(c_.simd, forward ? in_ : stack.rows, stack.dtype), stack.dtype};
  return forward ? all.from(c_.simd, row, expert * out_ + col) : all.from(c_.simd, expert * out_ + row, col);
}

PackArgs ExpertPanels::dequantized(int64_t expert, const Block& part, float* buffer, int thread) const {
  const Tensor& stack = weights_.matrix;
  const Block own = weights_.transposed ? Block{expert * out_ + part.col, part.cols, part.row, part.rows}
                                        : Block{expert * out_ + part.row, part.rows, part.col, part.cols};
  // The buffer holds the transpose of `own`.
  const int64_t stride = padded_stride(own.rows);
  if (stack.formats) {
    const BlockSegment segment(c_.simd, stack, 0);
    for (int64_t i = 0; i < own.rows; i += segment.panel_width())
      segment.decode(own.row + i, std::min(segment.panel_width(), own.rows - i), own.col, own.cols,
                     buffer + i, stride);
  } else if (stack.layout == Layout::plain) {
    const BlockMatrix blocks(stack);
    for (int64_t row = own.row; row < own.row + own.rows; ++row) {
      for (int64_t col = own.col; col < own.col + own.cols; col += kBlockWidth) {
        float scale = 0, *to = buffer + (col - own.col) * stride + (row - own.row);
        convert(&scale, DType::f32, &blocks.scale(row, col / kBlockWidth), DType::f16, 1);
        for (int j = 0; j < kBlockWidth; ++j)
          to[j * stride] =
              scale * static_cast<float>(code_at(stack.dtype, blocks.codes(row, col / kBlockWidth), j));
      }
    }
  } else {
    const QuantizedWeight weight(c_, stack);
    for (int64_t i = 0; i < own.rows; i += weight.panel_width) {
      const auto* panel = static_cast<const char*>(weight.panel((own.row + i) / weight.panel_width, thread));
      weight.kernels.decode(stack.dtype, panel + plain_bytes(weight.panel_width, own.col, stack.dtype),
                            own.cols / kBlockWidth, buffer + i, stride);
    }
  }
  return {buffer, DType::f32, weights_.transposed ? stride : 1, weights_.transposed ? 1 : stride};
}

Panels ExpertPanels::panels(int64_t expert, const Block& part, bool widens, int thread) const {
  const VectorKernels& simd = c_.simd;
  const Tensor& stack = weights_.matrix;
  // The scratch has three parts: what widened() writes, the panels, and dequantized values.
  const int64_t floats = (part.rows + 32) * (kBlockCols + 16);
  float* scratch = c_.scratch(thread, 3 * floats) + floats;
  const bool is_packed = stack.layout != Layout::plain && !has_blocks(stack.dtype);
  const DType dtype = is_packed ? stack.dtype : compute_dtype_;
  Panels panels{reinterpret_cast<char*>(scratch), panel_bytes(simd, part.rows, dtype), dtype};
  if (is_packed && weights_.is_prepacked()) {
    panels = in_place(expert, part.row, part.col);
  } else if (is_packed) {
    const Panels source = in_place(expert, part.col, 0);
    simd.transpose_panels(
        {source.first, source.stride, part.row, part.rows, part.cols, panels.first, panels.stride});
  } else {
    const int64_t first = expert * out_;
    const PackArgs from =
        has_blocks(stack.dtype) ? dequantized(expert, part, scratch + floats, thread)
        : weights_.transposed
            ? PackArgs{stack.address(first + part.col, part.row), stack.dtype, 1, stack.stride}
            : PackArgs{stack.address(first + part.row, part.col), stack.dtype, stack.stride, 1};
    simd.pack({from.b, from.dtype, from.k_stride, from.n_stride, part.rows, part.cols, panels.first,
               panels.stride, panel_format(dtype)});
  }
  return widens && dtype == DType::bf16 ? widened(c_, thread, panels, part.rows, part.cols) : panels;
}

PrefetchHint ExpertPanels::after(int64_t expert, const Block& part, int64_t next) const {
  const Tensor& stack = weights_.matrix;
  const int64_t k = weights_.transposed ? in_ : out_, n = weights_.transposed ? out_ : in_;
  if (stack.layout == Layout::plain || stack.formats) return {};
  if (weights_.is_prepacked()) {
    const bool deeper = part.row + part.rows < k, wider = part.col + part.cols < n;
    const int64_t row = deeper ? part.row + part.rows : 0;
    const Panels panels = deeper  ? in_place(expert, row, part.col)
                          : wider ? in_place(expert, 0, part.col + part.cols)
                                  : in_place(next, 0, 0);
    return {panels.first, panels.stride, panel_bytes(c_.simd, std::min(part.rows, k - row), panels.dtype)};
  }
  if (next == expert) return {};
  // A part is spread over all the panels of the forward pass. So each part fetches its share of the next
  // expert, in the order of memory.
  const int64_t expert_bytes = is_quantized(stack.dtype)
                                   ? plain_bytes(out_, in_, stack.dtype)
                                   : out_ / c_.simd.panel_width * in_place(0, 0, 0).stride;
  const int64_t done = part.col * k + part.row * part.cols;
  return {static_cast<const char*>(stack.data) + next * expert_bytes + expert_bytes * done / (k * n), 0,
          expert_bytes * part.rows * part.cols / (k * n)};
}

}  // namespace lathe::cpu
