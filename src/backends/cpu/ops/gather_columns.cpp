#include <algorithm>

#include "backends/cpu/ops/kernels.h"

namespace lathe::cpu {

void run(const GatherColumnsOp& op, const Args<GatherColumnsOp>& t, Context& c) {
  c.for_rows(t.y, [&](int64_t row) {
    float* y = t.y.row(row);
    if (!t.base) {
      std::fill_n(y, t.y.cols, 0.0f);
    } else if (t.base.data != t.y.data) {
      std::copy_n(t.base.row(row), t.y.cols, y);
    }
    for (const ColumnMove& m : op.moves) {
      const float* from = (m.from_b ? t.b : t.a).row(row) + m.from;
      for (int64_t i = 0; i < m.count; ++i) {
        float* to = y + m.to + i * m.to_step;
        c.simd.add(to, from + i * m.from_step, m.width, to);
      }
    }
  });
}

}  // namespace lathe::cpu
