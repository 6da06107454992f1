#include <algorithm>
#include <cstring>

#include "backends/cpu/matmul/block_weight.h"
#include "backends/cpu/matmul/matmul.h"
#include "backends/cpu/matmul/quantized_weight.h"
#include "backends/cpu/ops/kernels.h"

namespace lathe::cpu {

namespace {

// A tied head's rows are the columns of its panels.
void read_packed_row(Context& c, int thread, const Tensor& table, int64_t id, float* values) {
  const int64_t width = c.simd.panel_width, unit = table.dtype == DType::f16 ? 2 : 4;
  const int64_t panel = panel_bytes(c.simd, table.cols, table.dtype), steps = panel / (width * unit);
  const char* from = static_cast<const char*>(table.data) + id / width * panel + id % width * unit;
  auto* row = reinterpret_cast<char*>(c.scratch(thread, steps));
  for (int64_t i = 0; i < steps; ++i, from += width * unit)
    unit == 2 ? std::memcpy(row + 2 * i, from, 2) : std::memcpy(row + 4 * i, from, 4);
  c.simd.widen(row, table.dtype, table.cols, values);
}

}  // namespace

void run(const EmbeddingOp&, const Args<EmbeddingOp>& t, Context& c) {
  if (t.table.formats) {
    c.for_ranges(t.y.rows, 1, [&](int64_t row, int64_t, int) {
      const int64_t id = index_at(t.ids, row);
      BlockSegment(c.simd, t.table, id).unpack(id, t.y.row(row));
    });
    return;
  }
  if (is_quantized(t.table.dtype)) {
    const QuantizedWeight table(c, t.table);
    c.for_ranges(t.y.rows, 1, [&](int64_t row, int64_t, int thread) {
      table.dequantize_row(index_at(t.ids, row), t.y.row(row), thread);
    });
    return;
  }
  if (t.table.layout == Layout::packed) {
    c.for_ranges(t.y.rows, c.grain(t.y.rows, 4, 1), [&](int64_t begin, int64_t end, int thread) {
      for (int64_t row = begin; row < end; ++row)
        read_packed_row(c, thread, t.table, index_at(t.ids, row), t.y.row(row));
    });
    return;
  }
  c.for_rows(t.y, [&](int64_t row) {
    c.simd.widen(t.table.address(index_at(t.ids, row), 0), t.table.dtype, t.y.cols, t.y.row(row));
  });
}

void run(const EmbeddingBackwardOp&, const Args<EmbeddingBackwardOp>& t, Context& c) {
  // Ids repeat, so a task owns some columns, of the ids that leave one remainder.
  constexpr int64_t kCols = 128;
  const int64_t strips = ceil_div(t.dy.cols, kCols), classes = ceil_div(2 * c.thread_count(), strips);
  c.for_ranges(strips * classes, 1, [&](int64_t task, int64_t, int) {
    const int64_t col = task % strips * kCols, cols = std::min(kCols, t.dy.cols - col);
    for (int64_t row = 0; row < t.dy.rows; ++row) {
      const int64_t id = index_at(t.ids, row);
      if (id % classes != task / strips) continue;
      float* sum = t.d_table.row(id) + col;
      c.simd.add(sum, t.dy.row(row) + col, cols, sum);
    }
  });
}

void run(const ScatterRowsOp&, const Args<ScatterRowsOp>& t, Context& c) {
  c.for_rows(t.y, [&](int64_t row) { std::fill_n(t.y.row(row), t.y.cols, 0.0f); });
  c.for_rows(t.x, [&](int64_t row) { std::copy_n(t.x.row(row), t.x.cols, t.y.row(index_at(t.rows, row))); });
}

}  // namespace lathe::cpu
