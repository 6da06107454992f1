#include "backends/cuda/matmul/matmul.h"
#include "backends/cuda/ops/lstm/lstm.cuh"

namespace lathe::cuda {
namespace {

// The parts of the workspace. All but `inputs` have a row for each sequence, and serve the stepwise path.
struct LstmBuffers {
  Tensor inputs, h, c, preactivations, output;

  LstmBuffers(const Args<LstmOp>& t, BumpAllocator& allocator) {
    const int64_t sequences = t.offsets.rows - 1, hidden = t.weight_hh.rows / 4;
    h = allocator.take(sequences, t.y.cols, t.y.dtype);
    c = allocator.take(sequences, hidden);
    preactivations = allocator.take(sequences, 4 * hidden);
    output = t.weight_hr ? allocator.take(sequences, hidden, t.y.dtype) : h;
    inputs = t.gates ? t.gates : allocator.take(t.x.rows, 4 * hidden);
  }
};

template <class T>
struct LstmForward : LstmSteps {
  View<float> inputs, bias_ih, bias_hh, h0, c0, cache, gates, cells, hn, cn;
  View<int32_t> positions, page_offsets, pages;
  View<T> y;

  LstmForward(const LstmOp& op, const Args<LstmOp>& t, const Tensor& inputs)
      : LstmSteps(op, t),
        inputs(inputs),
        bias_ih(t.bias_ih),
        bias_hh(t.bias_hh),
        h0(t.h0),
        c0(t.c0),
        cache(t.cache),
        gates(t.gates),
        cells(t.cells),
        hn(t.hn),
        cn(t.cn),
        positions(t.positions),
        page_offsets(t.page_offsets),
        pages(t.pages),
        y(t.y) {}

  __device__ float bias(int col) const {
    return value_or_zero(bias_ih, 0, col) + value_or_zero(bias_hh, 0, col);
  }

  // [h | c] of a position.
  __device__ float* cached(int s, int position) const {
    return cache.at(pages[page_offsets[s] + position / kPageTokens],
                    position % kPageTokens * (width + hidden));
  }

  __device__ float initial(View<float> given, int s, int unit, int cache_column) const {
    const int position = cache ? positions[row(s, 0)] : 0;
    return position > 0 ? cached(s, position - 1)[cache_column + unit] : value_or_zero(given, s, unit);
  }
  __device__ float initial_h(int s, int unit) const { return initial(h0, s, unit, 0); }
  __device__ float initial_c(int s, int unit) const { return initial(c0, s, unit, width); }

  __device__ void put_h(int s, int64_t row, bool last, int unit, float h) const {
    *y.at(row, unit) = narrow<T>(h);
    if (cache) cached(s, positions[row])[unit] = h;
    if (last && hn) *hn.at(s, unit) = h;
  }
  __device__ void put_c(int s, int64_t row, bool last, int unit, float c) const {
    if (cells) *cells.at(row, unit) = c;
    if (cache) cached(s, positions[row])[width + unit] = c;
    if (last && cn) *cn.at(s, unit) = c;
  }
};

// The sigmoid is a scaled tanh, so that the threads of a unit do not diverge.
__device__ float activate_gate(int gate, float z) {
  const float tanh_z = tanhf(gate == 2 ? z : 0.5f * z);
  return gate == 2 ? tanh_z : 0.5f + 0.5f * tanh_z;
}

// Updates c, and returns the unit's output.
__device__ float cell_forward(const Gates& gates, float& c) {
  c = gates.forget * c + gates.input * gates.candidate;
  return gates.output * tanhf(c);
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads) persistent_lstm_kernel(LstmForward<T> p, View<T> weight_hh) {
  const int s = own_sequence(), length = p.length(s);
  if (length == 0) return;
  const PersistentBlock<T> block(p.hidden);
  // The threads that only fill up the last warp follow the last unit, and write nothing.
  const bool real = thread_index() < 4 * p.hidden;
  const int unit = min(thread_index() / 4, p.hidden - 1), gate = thread_index() % 4,
            col = gate * p.hidden + unit;
  block.fill(weight_hh, false);
  if (real && gate == 0) block.vector(0)[unit] = p.initial_h(s, unit);
  const float bias = p.bias(col);
  float c = p.initial_c(s, unit);
  // A step's row is looked up two steps ahead and its input one, so that no step waits for memory.
  int64_t row = p.row(s, 0), next_row = p.row(s, min(1, length - 1));
  float input = real ? *p.inputs.at(row, col) : 0;
  for (int step = 0; step < length; ++step) {
    const bool last = step + 1 == length;
    const int64_t later_row = p.row(s, min(step + 2, length - 1));
    const float next_input = real && !last ? *p.inputs.at(next_row, col) : 0;
    __syncthreads();
    const float own = activate_gate(gate, block.dot(block.vector(step)) + input + bias);
    const float h = cell_forward(gather_gates(own), c);
    if (real && gate == 0) block.vector(step + 1)[unit] = h;
    if (real && gate == 0) p.put_h(s, row, last, unit, h);
    if (real && gate == 1) p.put_c(s, row, last, unit, c);
    if (real && p.gates) *p.gates.at(row, col) = own;
    row = next_row;
    next_row = later_row;
    input = next_input;
  }
}

template <class T>
__global__ void start_lstm_kernel(LstmForward<T> p, View<T> h, View<float> c) {
  const int s = own_sequence(), unit = own_unit();
  if (unit >= p.hidden || p.length(s) == 0) return;
  if (unit < p.width) *h.at(s, unit) = narrow<T>(p.initial_h(s, unit));
  *c.at(s, unit) = p.initial_c(s, unit);
}

template <class T>
__global__ void lstm_step_kernel(LstmForward<T> p, int step, bool projects, View<float> preactivations,
                                 View<float> c, View<T> output) {
  const int s = own_sequence(), unit = own_unit();
  if (unit >= p.hidden || step >= p.length(s)) return;
  const int64_t row = p.row(s, step);
  float gates[4];
#pragma unroll
  for (int gate = 0; gate < 4; ++gate) {
    const int col = gate * p.hidden + unit;
    gates[gate] = activate_gate(gate, *preactivations.at(s, col) + *p.inputs.at(row, col) + p.bias(col));
  }
#pragma unroll
  for (int gate = 0; gate < 4; ++gate) {
    if (p.gates) *p.gates.at(row, gate * p.hidden + unit) = gates[gate];
  }
  float cell = *c.at(s, unit);
  const float h = cell_forward({gates[0], gates[1], gates[2], gates[3]}, cell);
  *c.at(s, unit) = cell;
  *output.at(s, unit) = narrow<T>(h);
  p.put_c(s, row, step + 1 == p.length(s), unit, cell);
  if (!projects) p.put_h(s, row, step + 1 == p.length(s), unit, h);
}

template <class T>
__global__ void put_projected_kernel(LstmForward<T> p, int step, View<T> h) {
  const int s = own_sequence(), unit = own_unit();
  if (unit < p.width && step < p.length(s))
    p.put_h(s, p.row(s, step), step + 1 == p.length(s), unit, widen(*h.at(s, unit)));
}

}  // namespace

int64_t workspace(const LstmOp&, const Args<LstmOp>& t, const Context&) {
  BumpAllocator allocator;
  const LstmBuffers sized(t, allocator);
  return allocator.used();
}

void run(const LstmOp& op, const Args<LstmOp>& t, Context& c) {
  if (t.x.rows == 0) return;
  BumpAllocator allocator(c.launch.workspace);
  const LstmBuffers b(t, allocator);
  matmul({MatmulKind::forward, t.x, t.weight_ih, b.inputs}, c);
  with_type(t.y.dtype, [&]<class T>(T) {
    const LstmForward<T> p(op, t, b.inputs);
    if (const PersistentBlock<T> block(p.hidden); block.suits(t.weight_hr, c.device))
      return launch(c, persistent_lstm_kernel<T>, block.grid(p.sequences), p, t.weight_hh);
    const bool projects = static_cast<bool>(t.weight_hr);
    launch(c, start_lstm_kernel<T>, p.unit_grid(), p, b.h, b.c);
    for (int step = 0; step < p.max_steps(t.x.rows, c.launch.limits); ++step) {
      matmul({MatmulKind::forward, b.h, t.weight_hh, b.preactivations}, c);
      launch(c, lstm_step_kernel<T>, p.unit_grid(), p, step, projects, b.preactivations, b.c, b.output);
      if (!projects) continue;
      matmul({MatmulKind::forward, b.output, t.weight_hr, b.h}, c);
      launch(c, put_projected_kernel<T>, p.unit_grid(), p, step, b.h);
    }
  });
}

}  // namespace lathe::cuda
