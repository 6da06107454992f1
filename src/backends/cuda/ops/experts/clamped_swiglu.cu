#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/ops/kernels.h"

namespace lathe::cuda {
namespace {

// A thread takes one pack of x, which is four pairs. With dy it writes dx, and otherwise y.
template <class T>
__global__ void clamped_swiglu_kernel(Packs packs, ClampedSwigluOp op, View<T> x, View<T> dy,
                                      View<T> result) {
  const Packs::Position p = packs.mine();
  if (p.count == 0) return;
  const int64_t pairs = (p.count < kPack ? p.count : kPack) / 2;
  const Floats inputs = load(x.at(p.row, p.col), p.count);
  const Floats gradients = dy ? load(dy.at(p.row, p.col / 2), pairs) : Floats{};
  Floats y, dx;
#pragma unroll
  for (int i = 0; i < kPack / 2; ++i) {
    const bool caps_gate = inputs[2 * i] > op.limit, caps_up = fabsf(inputs[2 * i + 1]) > op.limit;
    const float gate = caps_gate ? op.limit : inputs[2 * i];
    const float up = caps_up ? copysignf(op.limit, inputs[2 * i + 1]) : inputs[2 * i + 1];
    const float sigmoid = 1 / (1 + expf(-op.alpha * gate));
    y[i] = (up + 1) * gate * sigmoid;
    dx[2 * i] = caps_gate ? 0 : gradients[i] * (up + 1) * sigmoid * (1 + op.alpha * gate * (1 - sigmoid));
    dx[2 * i + 1] = caps_up ? 0 : gradients[i] * gate * sigmoid;
  }
  if (dy) return store(result.at(p.row, p.col), p.count, dx);
  store(result.at(p.row, p.col / 2), pairs, y);
}

void clamped_swiglu(const ClampedSwigluOp& op, const Tensor& x, const Tensor& dy, const Tensor& result,
                    Context& c) {
  const Packs packs(x.rows, x.cols);
  with_type(x.dtype,
            [&]<class T>(T) { launch(c, clamped_swiglu_kernel<T>, packs.grid(), packs, op, x, dy, result); });
}

}  // namespace

void run(const ClampedSwigluOp& op, const Args<ClampedSwigluOp>& t, Context& c) {
  clamped_swiglu(op, t.x, {}, t.y, c);
}

void run(const ClampedSwigluBackwardOp& op, const Args<ClampedSwigluBackwardOp>& t, Context& c) {
  clamped_swiglu(op.forward, t.x, t.dy, t.dx, c);
}

}  // namespace lathe::cuda
