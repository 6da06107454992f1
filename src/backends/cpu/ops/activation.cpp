#include "backends/cpu/ops/kernels.h"

namespace lathe::cpu {

void run(const ActivationOp& op, const Args<ActivationOp>& t, Context& c) {
  const int64_t width = t.y.cols;
  c.for_rows(t.y, [&](int64_t row) {
    c.simd.activate(op.function, t.x.row(row), op.gated ? t.x.row(row) + width : nullptr, width,
                    t.y.row(row));
  });
}

void run(const ActivationBackwardOp& op, const Args<ActivationBackwardOp>& t, Context& c) {
  const int64_t width = t.dy.cols;
  const bool gated = op.forward.gated;
  c.for_rows(t.dy, [&](int64_t row) {
    c.simd.activate_backward(op.forward.function, t.x.row(row), gated ? t.x.row(row) + width : nullptr,
                             t.dy.row(row), width, t.dx.row(row), gated ? t.dx.row(row) + width : nullptr);
  });
}

}  // namespace lathe::cpu
