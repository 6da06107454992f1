#include "backends/cpu/matmul/block_weight.h"
#include "backends/cpu/matmul/matmul.h"
#include "backends/cpu/matmul/quantized_weight.h"
#include "backends/cpu/ops/kernels.h"

namespace lathe::cpu {

void run(const DeriveOp&, const Args<DeriveOp>& t, Context& c) {
  if (is_fp8(t.copy.dtype)) return run(Fp8CastOp{}, {t.weight, fp8_parts(t.copy)}, c);
  const Tensor& weight = t.weight;
  if (t.copy.formats) {
    for (const Segment& part : weight.formats->segments) {
      const BlockSegment copy(c.simd, t.copy, part.row);
      const int64_t row_bytes = part.format->row_bytes(weight.cols);
      const uint8_t* blocks = plain_row(weight, part.row);
      c.for_ranges(part.rows, copy.panel_width(), [&](int64_t begin, int64_t end, int) {
        copy.pack(part.row + begin, end - begin, blocks + begin * row_bytes);
      });
    }
    return;
  }
  if (is_quantized(t.copy.dtype)) {
    const QuantizedWeight copy(c, t.copy);
    c.for_each(copy.panels, [&](int64_t panel, int thread) { copy.encode_panel(panel, weight, thread); });
    return;
  }
  if (t.copy.layout == Layout::plain) {
    c.for_rows(weight, [&](int64_t row) {
      convert(t.copy.address(row, 0), t.copy.dtype, weight.address(row, 0), weight.dtype, weight.cols);
    });
    return;
  }
  if (weight.size() == 0) return;
  const MatmulOperand b{weight, t.copy.layout == Layout::packed};
  const int64_t panel = panel_bytes(c.simd, b.rows(), t.copy.dtype);
  // A narrow weight has too few strips of columns for many threads, so those are cut across as well.
  const int64_t cols = b.transposed ? 64 : 128, strips = ceil_div(b.cols(), cols);
  const int64_t rows = round_up(ceil_div(b.rows(), ceil_div(2 * c.thread_count(), strips)), 32);
  c.for_ranges(strips * ceil_div(b.rows(), rows), 1, [&](int64_t task, int64_t, int) {
    const int64_t row = task / strips * rows, col = task % strips * cols;
    char* to = static_cast<char*>(t.copy.data) + col / c.simd.panel_width * panel +
               panel_bytes(c.simd, row, t.copy.dtype);
    c.simd.pack({b.transposed ? weight.address(col, row) : weight.address(row, col), weight.dtype,
                 b.transposed ? 1 : weight.stride, b.transposed ? weight.stride : 1,
                 std::min(rows, b.rows() - row), std::min(cols, b.cols() - col), to, panel,
                 panel_format(t.copy.dtype)});
  });
}

}  // namespace lathe::cpu
