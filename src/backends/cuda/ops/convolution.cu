#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/ops/activation.cuh"
#include "backends/cuda/ops/attention/cache.cuh"
#include "backends/cuda/ops/kernels.h"

namespace lathe::cuda {
namespace {

// Rows in each partial sum of the weight's gradient.
constexpr int kConvRowsPerPart = 64;

// What the kernels read. A thread works on one pack of channels, `p`.
template <class T>
struct ConvInputs {
  View<T> x;
  View<float> weight, bias, state;
  View<int32_t> offsets, positions, slots;
  int sequences, channels, taps;
  bool silu, gated;

  ConvInputs(const CausalConvOp& op, const Args<CausalConvOp>& t)
      : x(t.x),
        weight(t.weight),
        bias(t.bias),
        state(t.state),
        offsets(t.offsets),
        positions(t.positions),
        slots(t.slots),
        sequences(static_cast<int>(t.offsets.rows) - 1),
        channels(static_cast<int>(op.channels)),
        taps(static_cast<int>(op.taps)),
        silu(op.silu),
        gated(op.gated) {}

  __device__ int sequence_of(int64_t row) const {
    return last_at_or_before(static_cast<int>(row), sequences, [&](int s) { return offsets[s]; });
  }

  // Part 0, 1 or 2 of a gated row.
  __device__ Floats part(int64_t row, int index, const Packs::Position& p) const {
    return load(x.at(row, int64_t{index} * channels + p.col), p.count);
  }

  // u of a row, which may lie up to taps - 1 before sequence s.
  __device__ Floats input(int s, int64_t row, const Packs::Position& p) const {
    const int begin = offsets[s];
    if (row >= begin) return gated ? times(part(row, 0, p), part(row, 2, p)) : part(row, 0, p);
    if (!state || positions[begin] == 0) return {};
    return load(state.at(slots[s], (row - begin + taps - 1) * channels + p.col), p.count);
  }

  // sums += the weights of tap k * values.
  __device__ void add_tap(Floats& sums, int k, const Floats& values, const Packs::Position& p) const {
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (i < p.count) sums[i] += *weight.at(0, (p.col + i) * taps + k) * values[i];
    }
  }

  __device__ Floats convolve(int s, const Packs::Position& p) const {
    Floats z = bias ? load(bias.at(0, p.col), p.count) : Floats{};
    for (int k = 0; k < taps; ++k) add_tap(z, k, input(s, p.row - taps + 1 + k, p), p);
    return z;
  }

  __device__ Point activate(float z) const { return silu ? evaluate(Activation::silu, z) : Point{z, 1}; }

  __device__ static Floats times(Floats a, const Floats& b) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) a[i] *= b[i];
    return a;
  }
};

template <class T>
__global__ void conv_kernel(Packs packs, ConvInputs<T> in, View<T> y) {
  pdl_release_and_wait();
  const Packs::Position p = packs.mine();
  if (p.count == 0 || p.row >= in.offsets[in.sequences]) return;
  Floats z = in.convolve(in.sequence_of(p.row), p);
#pragma unroll
  for (int i = 0; i < kPack; ++i) z[i] = in.activate(z[i]).value;
  store(y.at(p.row, p.col), p.count, in.gated ? in.times(z, in.part(p.row, 1, p)) : z);
}

// The rows of `packs` are sequences. After few tokens the state's later rows move to its earlier ones.
template <class T>
__global__ void conv_state_kernel(Packs packs, ConvInputs<T> in) {
  pdl_release_and_wait();
  const Packs::Position p = packs.mine();
  const int s = static_cast<int>(p.row);
  if (p.count == 0 || in.offsets[s] == in.offsets[s + 1]) return;
  for (int j = 0; j < in.taps - 1; ++j) {
    store(in.state.at(in.slots[s], int64_t{j} * in.channels + p.col), p.count,
          in.input(s, in.offsets[s + 1] - in.taps + 1 + j, p));
  }
}

// Writes dz, and the gate's part of dx.
template <class T>
__global__ void conv_dz_kernel(Packs packs, ConvInputs<T> in, View<T> dy, View<float> dz, View<T> dx) {
  const Packs::Position p = packs.mine();
  if (p.count == 0) return;
  const Floats z = in.convolve(in.sequence_of(p.row), p), gradient = load(dy.at(p.row, p.col), p.count);
  Floats own, d_gate;
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    const Point point = in.activate(z[i]);
    own[i] = gradient[i] * point.slope;
    d_gate[i] = gradient[i] * point.value;
  }
  store(dz.at(p.row, p.col), p.count, in.gated ? in.times(own, in.part(p.row, 1, p)) : own);
  if (in.gated) store(dx.at(p.row, in.channels + p.col), p.count, d_gate);
}

template <class T>
__global__ void conv_dx_kernel(Packs packs, ConvInputs<T> in, View<float> dz, View<T> dx) {
  const Packs::Position p = packs.mine();
  if (p.count == 0) return;
  const int limit = in.offsets[in.sequence_of(p.row) + 1];
  Floats du;
  for (int ahead = 0; ahead < in.taps && p.row + ahead < limit; ++ahead)
    in.add_tap(du, in.taps - 1 - ahead, load(dz.at(p.row + ahead, p.col), p.count), p);
  store(dx.at(p.row, p.col), p.count, in.gated ? in.times(du, in.part(p.row, 2, p)) : du);
  if (in.gated) store(dx.at(p.row, 2 * in.channels + p.col), p.count, in.times(du, in.part(p.row, 0, p)));
}

// The rows of `parts` are chunks of kConvRowsPerPart rows, and blockIdx.y is the tap.
template <class T>
__global__ void conv_d_weight_kernel(Packs parts, ConvInputs<T> in, View<float> dz, View<float> partials) {
  const Packs::Position p = parts.mine();
  if (p.count == 0) return;
  const int k = static_cast<int>(blockIdx.y), first = static_cast<int>(p.row) * kConvRowsPerPart,
            end = min(first + kConvRowsPerPart, in.offsets[in.sequences]);
  Floats sums;
  for (int row = first, s = in.sequence_of(first); row < end; ++row) {
    while (row >= in.offsets[s + 1]) ++s;
    const Floats terms = in.times(load(dz.at(row, p.col), p.count), in.input(s, row - in.taps + 1 + k, p));
#pragma unroll
    for (int i = 0; i < kPack; ++i) sums[i] += terms[i];
  }
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    if (i < p.count) *partials.at(p.row, (p.col + i) * in.taps + k) = sums[i];
  }
}

struct ConvWorkspace {
  Tensor dz, weight_partials, bias_partials;

  ConvWorkspace(const CausalConvOp& op, const Args<CausalConvBackwardOp>& t, BumpAllocator& allocator)
      : dz(allocator.take(t.x.rows, op.channels)),
        weight_partials(allocator.take(ceil_div(t.x.rows, kConvRowsPerPart), t.d_weight.cols)),
        bias_partials(allocator.take(row_sum_parts(t.x.rows), t.d_bias.cols)) {}
};

}  // namespace

void run(const CausalConvOp& op, const Args<CausalConvOp>& t, Context& c) {
  const Packs packs(t.x.rows, op.channels), states(t.state ? t.offsets.rows - 1 : 0, op.channels);
  with_type(t.x.dtype, [&]<class T>(T) {
    launch(c, conv_kernel<T>, packs.grid().with_pdl(), packs, {op, t}, t.y);
    launch(c, conv_state_kernel<T>, states.grid().with_pdl(), states, {op, t});
  });
}

int64_t workspace(const CausalConvBackwardOp& op, const Args<CausalConvBackwardOp>& t, const Context&) {
  BumpAllocator allocator;
  const ConvWorkspace unplaced(op.forward, t, allocator);
  return allocator.used();
}

void run(const CausalConvBackwardOp& backward, const Args<CausalConvBackwardOp>& t, Context& c) {
  if (t.x.rows == 0) return;
  const CausalConvOp& op = backward.forward;
  BumpAllocator allocator(c.launch.workspace);
  const ConvWorkspace w(op, t, allocator);
  const Packs packs(t.x.rows, op.channels), parts(w.weight_partials.rows, op.channels);
  with_type(t.x.dtype, [&]<class T>(T) {
    const ConvInputs<T> in(op, {.x = t.x, .offsets = t.offsets, .weight = t.weight, .bias = t.bias});
    launch(c, conv_dz_kernel<T>, packs.grid(), packs, in, t.dy, w.dz, t.dx);
    launch(c, conv_dx_kernel<T>, packs.grid(), packs, in, w.dz, t.dx);
    if (t.d_weight)
      launch(c, conv_d_weight_kernel<T>, {.x = parts.grid().x, .y = op.taps}, parts, in, w.dz,
             w.weight_partials);
  });
  if (t.d_weight) sum_partials(w.weight_partials, t.d_weight, Write::add, c);
  if (t.d_bias) add_row_sum(w.dz, w.bias_partials, t.d_bias, c);
}

}  // namespace lathe::cuda
