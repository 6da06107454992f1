#include "backends/cpu/ops/kernels.h"

namespace lathe::cpu {

void run(const ClampedSwigluOp& op, const Args<ClampedSwigluOp>& t, Context& c) {
  c.for_rows(t.y, [&](int64_t row) {
    c.simd.clamped_swiglu(op.alpha, op.limit, t.x.row(row), t.y.cols, t.y.row(row));
  });
}

void run(const ClampedSwigluBackwardOp& op, const Args<ClampedSwigluBackwardOp>& t, Context& c) {
  c.for_rows(t.dy, [&](int64_t row) {
    c.simd.clamped_swiglu_backward(op.forward.alpha, op.forward.limit, t.x.row(row), t.dy.row(row), t.dy.cols,
                                   t.dx.row(row));
  });
}

}  // namespace lathe::cpu
