#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/ops/kernels.h"

namespace lathe::cuda {
namespace {

// The functions of map_kernel. Each gives the result for the element at (row, col).
struct TimesScalar {
  float factor;
  View<float> scalar;
  bool by_row;

  __device__ float operator()(float x, int64_t row, int64_t) const {
    return x * (scalar ? factor * scalar[by_row ? row : 0] : factor);
  }
};

struct TimesTemperature {
  QueryScaleOp op;
  View<int32_t> positions;

  __device__ float operator()(float x, int64_t row, int64_t col) const {
    const int periods = positions[row] / static_cast<int>(op.period);
    return col < op.columns ? x * (1 + op.beta * logf(static_cast<float>(1 + periods))) : x;
  }
};

struct SoftCapped {
  float cap;

  __device__ float operator()(float x, int64_t, int64_t) const { return cap * tanhf(x / cap); }
};

__device__ inline float sigmoid_of(float x) { return 1 / (1 + expf(-x)); }

template <class T>
struct TimesSigmoid {
  int span;
  View<T> gate;

  __device__ float operator()(float x, int64_t row, int64_t col) const {
    return x * sigmoid_of(widen(*gate.at(row, static_cast<int>(col) / span)));
  }
};

template <class T, class Function>
__global__ void map_kernel(Packs packs, Function function, View<T> x, View<T> y) {
  pdl_release_and_wait();
  const Packs::Position p = packs.mine();
  if (p.count == 0) return;
  Floats values = load(x.at(p.row, p.col), p.count);
#pragma unroll
  for (int i = 0; i < kPack; ++i) values[i] = i < p.count ? function(values[i], p.row, p.col + i) : 0;
  store(y.at(p.row, p.col), p.count, values);
}

template <class T, class Function>
void launch_map(const Function& function, const Tensor& x, const Tensor& y, Context& c) {
  const Packs packs(y.rows, y.cols);
  launch(c, map_kernel<T, Function>, packs.grid().with_pdl(), packs, function, x, y);
}

// With a gate for each column.
template <class T>
__global__ void gate_backward_kernel(Packs packs, View<T> xs, View<T> gates, View<T> dys, View<T> dxs,
                                     View<T> d_gates) {
  const Packs::Position p = packs.mine();
  if (p.count == 0) return;
  const Floats x = load(xs.at(p.row, p.col), p.count);
  Floats gate = load(gates.at(p.row, p.col), p.count), gradient = load(dys.at(p.row, p.col), p.count);
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    const float sigmoid = sigmoid_of(gate[i]);
    gradient[i] *= sigmoid;
    gate[i] = gradient[i] * x[i] * (1 - sigmoid);
  }
  store(dxs.at(p.row, p.col), p.count, gradient);
  store(d_gates.at(p.row, p.col), p.count, gate);
}

// A block for each gate, which serves `span` columns.
template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    shared_gate_backward_kernel(uint32_t per_row, int span, View<T> xs, View<T> gates, View<T> dys,
                                View<T> dxs, View<T> d_gates) {
  const int64_t row = blockIdx.x / per_row, column = blockIdx.x % per_row, first = column * span;
  const float sigmoid = sigmoid_of(widen(*gates.at(row, column)));
  float sum = 0;
  each_own_pack(span, [&](int col, int count) {
    const Floats x = load(xs.at(row, first + col), count);
    Floats gradient = load(dys.at(row, first + col), count);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      gradient[i] *= sigmoid;
      sum += gradient[i] * x[i];
    }
    store(dxs.at(row, first + col), count, gradient);
  });
  sum = block_reduce(sum);
  if (thread_index() == 0) *d_gates.at(row, column) = narrow<T>(sum * (1 - sigmoid));
}

}  // namespace

void run(const ScaleOp& op, const Args<ScaleOp>& t, Context& c) {
  with_type(t.y.dtype, [&]<class T>(T) {
    launch_map<T>(TimesScalar{op.factor, t.scalar, t.scalar.rows > 1}, t.x, t.y, c);
  });
}

void run(const QueryScaleOp& op, const Args<QueryScaleOp>& t, Context& c) {
  with_type(t.y.dtype, [&]<class T>(T) { launch_map<T>(TimesTemperature{op, t.positions}, t.qkv, t.y, c); });
}

void run(const SoftCapOp& op, const Args<SoftCapOp>& t, Context& c) {
  launch_map<float>(SoftCapped{op.cap}, t.x, t.y, c);
}

void run(const SigmoidGateOp&, const Args<SigmoidGateOp>& t, Context& c) {
  const auto span = static_cast<int>(t.x.cols / t.gate.cols);
  with_type(t.y.dtype, [&]<class T>(T) { launch_map<T>(TimesSigmoid<T>{span, t.gate}, t.x, t.y, c); });
}

void run(const SigmoidGateBackwardOp&, const Args<SigmoidGateBackwardOp>& t, Context& c) {
  const int64_t span = t.x.cols / t.gate.cols;
  const Packs packs(t.x.rows, t.x.cols);
  with_type(t.x.dtype, [&]<class T>(T) {
    if (span == 1)
      return launch(c, gate_backward_kernel<T>, packs.grid(), packs, t.x, t.gate, t.dy, t.dx, t.d_gate);
    launch(c, shared_gate_backward_kernel<T>, Grid{.x = t.gate.size(), .threads = threads_for_row(span)},
           t.gate.cols, span, t.x, t.gate, t.dy, t.dx, t.d_gate);
  });
}

}  // namespace lathe::cuda
