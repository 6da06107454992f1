#include <algorithm>
#include <cmath>

#include "backends/cpu/ops/kernels.h"

namespace lathe::cpu {

void run(const RopeTableOp& op, const Args<RopeTableOp>& t, Context& c) {
  const int64_t half = t.table.cols / 2;
  // A row's sines and cosines take a microsecond or more, which pays for a task.
  c.for_ranges(t.table.rows, 1, [&](int64_t row, int64_t, int) {
    const int64_t position = index_at(t.positions, row),
                  telling = op.telling_row(row, position, op.short_length);
    const bool is_long = !op.long_frequencies.empty() && telling >= 0 && telling < t.table.rows &&
                         index_at(t.positions, telling) == op.short_length;
    const std::vector<double>& frequencies = is_long ? op.long_frequencies : op.frequencies;
    for (int64_t j = 0; j < half; ++j) {
      const double angle = static_cast<double>(position) * frequencies[j];
      t.table.row(row)[j] = static_cast<float>(op.scale * std::cos(angle));
      t.table.row(row)[half + j] = static_cast<float>(op.scale * std::sin(angle));
    }
  });
}

void run(const RopeOp& op, const Args<RopeOp>& t, Context& c) {
  const Heads& heads = op.heads;
  const int64_t first_copied = t.table.cols < heads.width ? 0 : heads.value_column(0);
  c.for_rows(t.y, [&](int64_t row) {
    if (t.y.data != t.qkv.data)
      std::copy(t.qkv.row(row) + first_copied, t.qkv.row(row) + t.y.cols, t.y.row(row) + first_copied);
    c.simd.rotate(t.qkv.row(row), t.table.row(row), op.inverse ? -1.0f : 1.0f, t.table.cols / 2, heads.width,
                  heads.query + heads.key_value, t.y.row(row));
  });
}

}  // namespace lathe::cpu
