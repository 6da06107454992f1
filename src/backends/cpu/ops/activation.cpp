#include "backends/cpu/ops/kernels.h"

namespace lathe::cpu {

void run(const ActivationOp& op, const Args<ActivationOp>& t, Context& c) {
  const int64_t width = t.y.cols;
  c.for_rows(t.y, [&](int64_t row) {
    const float *x = t.x.row(row), *up = op.gated ? x + width : nullptr;
    t.y.dtype == DType::bf16
        ? c.simd.activate_to_bf16(op.function, x, up, width, static_cast<uint16_t*>(t.y.address(row, 0)))
        : c.simd.activate(op.function, x, up, width, t.y.row(row));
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
