#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/ops/activation.cuh"
#include "backends/cuda/ops/fp8.cuh"
#include "backends/cuda/ops/kernels.h"

namespace lathe::cuda {
namespace {

// Forward and backward are written as sources for fp8.cuh, which the plain kernel merely stores. `cols` are
// y's.
template <class T>
struct Activated {
  static constexpr int kMaxParts = 1;

  ActivationOp op;
  int64_t cols;
  View<T> x;

  template <class Count = WholePack>
  __device__ void get(int64_t row, int64_t col, Floats (&y)[1], Count count = {}) const {
    const Pack<T> gate = load_pack(x.at(row, col), count);
    const Floats up = op.gated ? load_pack(x.at(row, cols + col), count).widened() : Floats{};
    y[0] = gate.widened();
#pragma unroll
    for (int i = 0; i < kPack; ++i) y[0][i] = evaluate(op.function, y[0][i]).value * (op.gated ? up[i] : 1);
  }
};

template <class T>
struct ActivationGradient {
  static constexpr int kMaxParts = 2;

  ActivationOp op;
  int64_t cols;
  View<T> x, dy;

  template <class Count = WholePack>
  __device__ void get(int64_t row, int64_t col, Floats (&dx)[2], Count count = {}) const {
    const Pack<T> gate = load_pack(x.at(row, col), count), upstream = load_pack(dy.at(row, col), count);
    const Floats up = op.gated ? load_pack(x.at(row, cols + col), count).widened() : Floats{};
    Floats &d_gate = dx[0] = gate.widened(), &d_up = dx[1] = upstream.widened();
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const Point point = evaluate(op.function, d_gate[i]);
      d_gate[i] = d_up[i] * point.slope * (op.gated ? up[i] : 1);
      d_up[i] *= point.value;
    }
  }
};

template <class Source, class T>
__global__ void activation_kernel(Packs packs, Source source, View<T> result) {
  pdl_release_and_wait();
  const Packs::Position p = packs.mine();
  if (p.count == 0) return;
  Floats values[Source::kMaxParts];
  source.get(p.row, p.col, values, p.count);
  store(result.at(p.row, p.col), p.count, values[0]);
  if constexpr (Source::kMaxParts == 2) {
    if (source.op.gated) store(result.at(p.row, packs.cols + p.col), p.count, values[1]);
  }
}

}  // namespace

void run(const ActivationOp& op, const Args<ActivationOp>& t, Context& c) {
  const Packs packs(t.y.rows, t.y.cols);
  with_type(t.y.dtype, [&]<class T>(T) {
    launch(c, activation_kernel<Activated<T>, T>, packs.grid().with_pdl(), packs,
           Activated<T>{op, t.y.cols, t.x}, t.y);
  });
}

void run(const ActivationBackwardOp& op, const Args<ActivationBackwardOp>& t, Context& c) {
  const Packs packs(t.dy.rows, t.dy.cols);
  with_type(t.dy.dtype, [&]<class T>(T) {
    launch(c, activation_kernel<ActivationGradient<T>, T>, packs.grid(), packs,
           ActivationGradient<T>{op.forward, t.dy.cols, t.x, t.dy}, t.dx);
  });
}

void run(const CastingOp<ActivationOp>& op, const Args<CastingOp<ActivationOp>>& t, Context& c) {
  const Tensor& y = t.producer.y;
  Caster(y, t.y, c).produce(Activated<Bf16>{op.producer, y.cols, t.producer.x}, y, op.keeps_result);
}

void run(const CastingOp<ActivationBackwardOp>& op, const Args<CastingOp<ActivationBackwardOp>>& t,
         Context& c) {
  const Args<ActivationBackwardOp>& p = t.producer;
  const ActivationOp& forward = op.producer.forward;
  Caster(p.dx, t.y, c, forward.gated ? 2 : 1)
      .produce(ActivationGradient<Bf16>{forward, p.dy.cols, p.x, p.dy}, p.dx, op.keeps_result);
}

}  // namespace lathe::cuda
