#include "backends/cpu/ops/kernels.h"

namespace lathe::cpu {

void run(const AddOp&, const Args<AddOp>& t, Context& c) {
  c.for_rows(t.y, [&](int64_t row) { c.simd.add(t.a.row(row), t.b.row(row), t.y.cols, t.y.row(row)); });
}

void run(const DropoutOp& op, const Args<DropoutOp>& t, Context& c) {
  c.for_rows(t.y, [&](int64_t row) {
    c.simd.dropout(t.x.row(row), mask_of(op.dropout, t.row_keys, row), 0, t.y.cols, t.y.row(row));
  });
}

}  // namespace lathe::cpu
