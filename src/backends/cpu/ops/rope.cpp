#include <algorithm>
#include <cmath>

#include "backends/cpu/ops/kernels.h"

namespace lathe::cpu {

void run(const RopeTableOp& op, const Args<RopeTableOp>& t, Context& c) {
  const int64_t half = t.table.cols / 2;
  c.for_rows(t.table, [&](int64_t row) {
    const auto position = static_cast<double>(index_at(t.positions, row));
    for (int64_t j = 0; j < half; ++j) {
      const double angle = position * op.frequencies[j];
      t.table.row(row)[j] = static_cast<float>(op.scale * std::cos(angle));
      t.table.row(row)[half + j] = static_cast<float>(op.scale * std::sin(angle));
    }
  });
}

void run(const RopeOp& op, const Args<RopeOp>& t, Context& c) {
  const Heads& heads = op.heads;
  const int64_t values = heads.value_column(0);
  c.for_rows(t.y, [&](int64_t row) {
    c.simd.rotate(t.qkv.row(row), t.table.row(row), op.inverse ? -1.0f : 1.0f, heads.width,
                  heads.query + heads.key_value, t.y.row(row));
    if (t.y.data != t.qkv.data)
      std::copy_n(t.qkv.row(row) + values, heads.key_value_width(), t.y.row(row) + values);
  });
}

}  // namespace lathe::cpu
