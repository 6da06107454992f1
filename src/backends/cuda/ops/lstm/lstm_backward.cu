#include "backends/cuda/matmul/matmul.h"
#include "backends/cuda/ops/lstm/lstm.cuh"

namespace lathe::cuda {
namespace {

// The parts of the workspace.
struct LstmGradientBuffers {
  Tensor dh, dc, dz, d_step, d_output;               // by sequence
  Tensor d_gates, previous_h, outputs, d_projected;  // by token
  Tensor partials;

  LstmGradientBuffers(const Args<LstmBackwardOp>& t, BumpAllocator& allocator) {
    const int64_t sequences = t.offsets.rows - 1, tokens = t.y.rows, hidden = t.cells.cols, width = t.y.cols;
    const DType type = t.y.dtype;
    dh = t.d_h0 ? t.d_h0 : allocator.take(sequences, width);
    dc = t.d_c0 ? t.d_c0 : allocator.take(sequences, hidden);
    dz = allocator.take(sequences, 4 * hidden, type);
    d_gates = allocator.take(tokens, 4 * hidden, type);
    previous_h = allocator.take(tokens, width, type);
    partials = allocator.take(row_sum_parts(tokens), 4 * hidden);
    if (!t.weight_hr) return;
    d_step = allocator.take(sequences, width, type);
    d_output = allocator.take(sequences, hidden);
    outputs = allocator.take(tokens, hidden, type);
    d_projected = allocator.take(tokens, width, type);
  }
};

template <class T>
struct LstmBackward : LstmSteps {
  View<float> h0, c0, gates, cells, d_hn, d_cn, dh, dc;
  View<T> y, dy, d_gates, previous_h;

  LstmBackward(const LstmOp& op, const Args<LstmBackwardOp>& t, const LstmGradientBuffers& b)
      : LstmSteps(op, t),
        h0(t.h0),
        c0(t.c0),
        gates(t.gates),
        cells(t.cells),
        d_hn(t.d_hn),
        d_cn(t.d_cn),
        dh(b.dh),
        dc(b.dc),
        y(t.y),
        dy(t.dy),
        d_gates(b.d_gates),
        previous_h(b.previous_h) {}

  __device__ float h_before(int s, int step, int unit) const {
    return step > 0 ? widen(*y.at(row(s, step - 1), unit)) : value_or_zero(h0, s, unit);
  }
  __device__ float c_before(int s, int step, int unit) const {
    return step > 0 ? *cells.at(row(s, step - 1), unit) : value_or_zero(c0, s, unit);
  }
  // On the stepwise path, the whole gradient of a step's h.
  __device__ float d_step(int s, int step, int unit) const {
    return widen(*dy.at(row(s, step), unit)) +
           (step + 1 == length(s) ? value_or_zero(d_hn, s, unit) : *dh.at(s, unit));
  }
};

// The gradients of a unit's gates before their activations. `dc` moves a step back. `tanh_c` is tanh(c).
__device__ Gates cell_backward(const Gates& g, float tanh_c, float previous_c, float d_output, float& dc) {
  const float d_cell = dc + d_output * g.output * (1 - tanh_c * tanh_c);
  dc = d_cell * g.forget;
  return {d_cell * g.candidate * g.input * (1 - g.input), d_cell * previous_c * g.forget * (1 - g.forget),
          d_cell * g.input * (1 - g.candidate * g.candidate), d_output * tanh_c * g.output * (1 - g.output)};
}

// What a thread of a persistent block reads for a step.
struct SavedStep {
  int64_t row;
  float gate, dy, previous_h, previous_c;
};

template <class T>
__device__ SavedStep load_step(const LstmBackward<T>& p, int s, int step, int unit, int col) {
  const int64_t row = p.row(s, step);
  return {row, *p.gates.at(row, col), widen(*p.dy.at(row, unit)), p.h_before(s, step, unit),
          p.c_before(s, step, unit)};
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    persistent_lstm_backward_kernel(LstmBackward<T> p, View<T> weight_hh) {
  const int s = own_sequence(), length = p.length(s);
  const PersistentBlock<T> block(p.hidden);
  const bool real = thread_index() < 4 * p.hidden;
  const int unit = min(thread_index() / 4, p.hidden - 1), gate = thread_index() % 4,
            col = gate * p.hidden + unit;
  block.fill(weight_hh, true);
  float dh = value_or_zero(p.d_hn, s, unit), dc = value_or_zero(p.d_cn, s, unit);
  SavedStep now = load_step(p, s, length - 1, unit, col);
  float c = *p.cells.at(now.row, unit);
  for (int step = length - 1; step >= 0; --step) {
    // Prefetched a step ahead, so that it arrives during this one.
    const SavedStep next = load_step(p, s, step > 0 ? step - 1 : 0, unit, col);
    const float own = cell_backward(gather_gates(now.gate), tanhf(c), now.previous_c, dh + now.dy, dc)[gate];
    if (real) block.vector(step, gate)[unit] = own;
    if (real) *p.d_gates.at(now.row, col) = narrow<T>(own);
    if (real && gate == 0) *p.previous_h.at(now.row, unit) = narrow<T>(now.previous_h);
    __syncthreads();
    dh = warp_reduce<Sum, 4>(block.dot(block.vector(step, gate)));
    c = now.previous_c;
    now = next;
  }
  if (real && gate == 0) *p.dh.at(s, unit) = dh;
  if (real && gate == 0) *p.dc.at(s, unit) = dc;
}

template <class T>
__global__ void projected_gradient_kernel(LstmBackward<T> p, int step, View<T> d_step, View<T> d_projected) {
  const int s = own_sequence(), unit = own_unit();
  if (unit < p.width && step < p.length(s))
    *d_step.at(s, unit) = *d_projected.at(p.row(s, step), unit) = narrow<T>(p.d_step(s, step, unit));
}

// `d_output` and `outputs` come with a projection.
template <class T>
__global__ void lstm_step_backward_kernel(LstmBackward<T> p, int step, View<float> d_output, View<T> outputs,
                                          View<T> dz) {
  const int s = own_sequence(), unit = own_unit(), n = p.hidden;
  if (unit >= n || step >= p.length(s)) return;
  const int64_t row = p.row(s, step);
  const float* saved = p.gates.at(row, unit);
  const Gates gates{saved[0], saved[n], saved[2 * n], saved[3 * n]};
  const float tanh_c = tanhf(*p.cells.at(row, unit));
  float dc = step + 1 == p.length(s) ? value_or_zero(p.d_cn, s, unit) : *p.dc.at(s, unit);
  const Gates d = cell_backward(gates, tanh_c, p.c_before(s, step, unit),
                                d_output ? *d_output.at(s, unit) : p.d_step(s, step, unit), dc);
  *p.dc.at(s, unit) = dc;
#pragma unroll
  for (int gate = 0; gate < 4; ++gate)
    *dz.at(s, gate * n + unit) = *p.d_gates.at(row, gate * n + unit) = narrow<T>(d[gate]);
  if (unit < p.width) *p.previous_h.at(row, unit) = narrow<T>(p.h_before(s, step, unit));
  if (outputs) *outputs.at(row, unit) = narrow<T>(gates.output * tanh_c);
}

}  // namespace

int64_t workspace(const LstmBackwardOp&, const Args<LstmBackwardOp>& t, const Context&) {
  BumpAllocator allocator;
  const LstmGradientBuffers sized(t, allocator);
  return allocator.used();
}

void run(const LstmBackwardOp& op, const Args<LstmBackwardOp>& t, Context& c) {
  if (t.y.rows == 0) return;
  BumpAllocator allocator(c.launch.workspace);
  const LstmGradientBuffers b(t, allocator);
  with_type(t.y.dtype, [&]<class T>(T) {
    const LstmBackward<T> p(op.forward, t, b);
    if (const PersistentBlock<T> block(p.hidden); block.suits(t.weight_hr, c.device))
      return launch(c, persistent_lstm_backward_kernel<T>, block.grid(p.sequences), p, t.weight_hh);
    // Until a sequence's last step comes, its rows of these matmuls mean nothing, and nothing reads them.
    for (auto step = static_cast<int>(p.max_steps(t.y.rows, c.launch.limits)); step-- > 0;) {
      if (t.weight_hr) {
        launch(c, projected_gradient_kernel<T>, p.unit_grid(), p, step, b.d_step, b.d_projected);
        matmul({MatmulKind::dgrad, b.d_step, t.weight_hr, b.d_output}, c);
      }
      launch(c, lstm_step_backward_kernel<T>, p.unit_grid(), p, step, b.d_output, b.outputs, b.dz);
      matmul({MatmulKind::dgrad, b.dz, t.weight_hh, b.dh}, c);
    }
  });
  for (const Tensor& d_bias : {t.d_bias_ih, t.d_bias_hh}) {
    if (d_bias) add_row_sum(b.d_gates, b.partials, d_bias, c);
  }
  if (t.dx) matmul({MatmulKind::dgrad, b.d_gates, t.weight_ih, t.dx}, c);
  if (t.d_weight_ih) matmul({MatmulKind::wgrad, b.d_gates, t.x, t.d_weight_ih, Write::add}, c);
  if (t.d_weight_hh) matmul({MatmulKind::wgrad, b.d_gates, b.previous_h, t.d_weight_hh, Write::add}, c);
  if (t.d_weight_hr) matmul({MatmulKind::wgrad, b.d_projected, b.outputs, t.d_weight_hr, Write::add}, c);
}

}  // namespace lathe::cuda
