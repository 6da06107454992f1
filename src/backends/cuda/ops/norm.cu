// A block takes a row at a time. Each thread keeps its first pack in registers, which covers rows of up to
// 8,192 columns in one pass over memory; the rest of a wider row is read again.
#include "backends/cuda/ops/fp8.cuh"
#include "backends/cuda/ops/kernels.h"
#include "backends/cuda/ops/norm.cuh"

namespace lathe::cuda {
namespace {

// Each row of a matrix is `per_row` segments of `cols` columns, normalised apart: its heads, or all of it.
struct Segments {
  int64_t count;
  uint32_t per_row;
  int cols;

  Segments(const Tensor& x, int64_t cols) : count(x.size() / cols), per_row(x.cols / cols), cols(cols) {}

  template <class T>
  __device__ T* in(View<T> matrix, uint32_t segment) const {
    return matrix ? matrix.at(segment / per_row, int64_t{segment % per_row} * cols) : nullptr;
  }
};

// Before a cast to FP8 it is given `amax` and `moments`, and maybe no `ys`.
template <class T, bool kWide>
__global__ void __launch_bounds__(kMaxThreads)
    norm_kernel(NormOp op, Segments segments, View<T> xs, View<T> residuals, View<float> weight,
                View<float> bias, View<T> sums, View<T> ys, uint32_t* amax, RowMoments* moments) {
  pdl_release_and_wait();
  const int cols = segments.cols, first = thread_index() * kPack;
  const T *x = segments.in(xs, blockIdx.x), *residual = segments.in(residuals, blockIdx.x);
  T* sum = segments.in(sums, blockIdx.x);
  Floats held;
  each_own_pack<kWide>(cols, [&](int col, int count) {
    const Pack<T> input = load_pack(x + col, count);
    const Floats added = residual ? load(residual + col, count) : Floats{};
    Floats values = input.widened();
    if (residual) {
      // Backward normalises the stored sum, so forward must too.
#pragma unroll
      for (int i = 0; i < kPack; ++i) values[i] = rounded<T>(values[i] + added[i]);
      store(sum + col, count, values);
    }
    if (col == first) held = values;
  });
  const T* source = residual ? sum : x;
  const auto values = [&](int col) { return col == first ? held : load(source + col, cols - col); };
  T* y = segments.in(ys, blockIdx.x);
  float own_amax = 0;
  const RowMoments found = normalise_row<kWide>(op, cols, values, weight.data, bias.data,
                                                [&](int col, int count, const Floats& result) {
                                                  if (y) store(y + col, count, result);
                                                  if (amax) own_amax = amax_with(own_amax, result);
                                                });
  if (!amax) return;
  if (thread_index() == 0) moments[blockIdx.x] = found;
  update_amax(own_amax, amax);
}

// A source for fp8.cuh.
struct Normalised {
  static constexpr int kMaxParts = 1;

  NormOp op;
  View<Bf16> x;
  View<float> weight, bias;
  const RowMoments* moments;

  __device__ void get(int64_t row, int col, Floats (&y)[1]) const {
    y[0] = moments[row].normalised(load_aligned(x.at(row, col)).widened(),
                                   norm_weights(op, weight.data, col, kPack),
                                   bias ? load_aligned(bias.at(0, col)).widened() : Floats{});
  }
};

// Block b leaves its partial sums of the weight's and the bias's gradients in row b of their partials.
template <class T, bool kWide, bool kAmax>
__global__ void __launch_bounds__(kMaxThreads)
    norm_backward_kernel(NormOp op, Segments segments, View<T> xs, View<float> weight, View<T> dys,
                         View<T> d_sums, View<T> dxs, View<float> weight_partials, View<float> bias_partials,
                         uint32_t* amax) {
  const int cols = segments.cols, first = thread_index() * kPack;
  Floats held_d_weight, held_d_bias;
  float own_amax = 0;
  const auto accumulate = [&](View<float> partials, Floats& held, int col, bool fresh, const Floats& terms) {
    if (!partials) return;
    Floats sum = col == first ? held : fresh ? Floats{} : load(partials.at(blockIdx.x, col), cols - col);
#pragma unroll
    for (int i = 0; i < kPack; ++i) sum[i] += terms[i];
    if (col != first) return store(partials.at(blockIdx.x, col), cols - col, sum);
    held = sum;
  };

  for (uint32_t segment = blockIdx.x; segment < segments.count; segment += gridDim.x) {
    const T *x = segments.in(xs, segment), *dy = segments.in(dys, segment),
            *d_sum = segments.in(d_sums, segment);
    const Pack<T> held_x = load_pack(x + first, cols - first), held_dy = load_pack(dy + first, cols - first);
    const Pack<T> held_d_sum = d_sum ? load_pack(d_sum + first, cols - first) : Pack<T>{};
    const auto read = [&](const T* row, const Pack<T>& held, int col) {
      return (col == first ? held : load_pack(row + col, cols - col)).widened();
    };
    const float mean = row_mean<kWide>(op, cols, [&](int col) { return read(x, held_x, col); });

    float sums[3] = {};  // of centred^2, of dy * weight, and of dy * weight * centred
    each_own_pack<kWide>(cols, [&](int col, int count) {
      const Floats values = read(x, held_x, col), upstream = read(dy, held_dy, col);
      const Floats weights = norm_weights(op, weight.data, col, count);
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        const float centred = i < count ? values[i] - mean : 0;
        sums[0] += centred * centred;
        sums[1] += upstream[i] * weights[i];
        sums[2] += upstream[i] * weights[i] * centred;
      }
    });
    block_reduce(sums);
    const float factor = rstd(op, sums[0], cols);
    const float shift = op.kind == NormKind::layer ? sums[1] / static_cast<float>(cols) : 0;
    const float along = sums[2] * factor / static_cast<float>(cols);

    each_own_pack<kWide>(cols, [&](int col, int count) {
      const Floats upstream = read(dy, held_dy, col), weights = norm_weights(op, weight.data, col, count);
      Floats terms = read(x, held_x, col), dx = d_sum ? read(d_sum, held_d_sum, col) : Floats{};
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        const float normalised = (terms[i] - mean) * factor;
        dx[i] += (upstream[i] * weights[i] - shift - normalised * along) * factor;
        terms[i] = upstream[i] * normalised;
      }
      store(segments.in(dxs, segment) + col, count, dx);
      if (kAmax) own_amax = amax_with(own_amax, dx);
      accumulate(weight_partials, held_d_weight, col, segment == blockIdx.x, terms);
      accumulate(bias_partials, held_d_bias, col, segment == blockIdx.x, upstream);
    });
  }
  if (weight_partials) store(weight_partials.at(blockIdx.x, first), cols - first, held_d_weight);
  if (bias_partials) store(bias_partials.at(blockIdx.x, first), cols - first, held_d_bias);
  if (kAmax) update_amax(own_amax, amax);
}

// Only such rows need a loop over packs, which costs registers.
bool is_wide(const Segments& segments) { return segments.cols > kMaxThreads * kPack; }

struct NormPartials {
  int64_t blocks;
  Tensor weight, bias;

  // At 64 registers a thread, an SM holds 1,024 threads.
  NormPartials(const Segments& segments, const Args<NormBackwardOp>& t, const Device& device,
               BumpAllocator& allocator)
      : blocks(std::min<int64_t>(segments.count,
                                 device.sm_count * (kMaxThreads / threads_for_row(segments.cols)))) {
    if (t.d_weight) weight = allocator.take(blocks, segments.cols);
    if (t.d_bias) bias = allocator.take(blocks, segments.cols);
  }
};

void launch_norm(const NormOp& op, const Args<NormOp>& t, uint32_t* amax, RowMoments* moments, Context& c) {
  const Segments segments(t.x, op.width_in(t.x.cols));
  const Grid grid{.x = segments.count, .threads = threads_for_row(segments.cols), .pdl = true};
  with_type(t.x.dtype, [&]<class T>(T) {
    launch(c, is_wide(segments) ? norm_kernel<T, true> : norm_kernel<T, false>, grid, op, segments, t.x,
           t.residual, t.weight, t.bias, t.sum, t.y, amax, moments);
  });
}

template <class T, bool kAmax>
void launch_norm_backward(const NormBackwardOp& op, const Args<NormBackwardOp>& t, uint32_t* amax,
                          Context& c) {
  if (t.x.rows == 0) return;
  BumpAllocator allocator(c.launch.workspace);
  const Segments segments(t.x, op.forward.width_in(t.x.cols));
  const NormPartials partials(segments, t, c.device, allocator);
  const Grid grid{.x = partials.blocks, .threads = threads_for_row(segments.cols)};
  launch(c, is_wide(segments) ? norm_backward_kernel<T, true, kAmax> : norm_backward_kernel<T, false, kAmax>,
         grid, op.forward, segments, t.x, t.weight, t.dy, t.d_sum, t.dx, partials.weight, partials.bias,
         amax);
  if (t.d_weight) sum_partials(partials.weight, t.d_weight, Write::add, c);
  if (t.d_bias) sum_partials(partials.bias, t.d_bias, Write::add, c);
}

}  // namespace

void run(const NormOp& op, const Args<NormOp>& t, Context& c) { launch_norm(op, t, nullptr, nullptr, c); }

int64_t workspace(const CastingOp<NormOp>&, const Args<CastingOp<NormOp>>& t, const Context&) {
  return t.producer.x.rows * static_cast<int64_t>(sizeof(RowMoments));
}

void run(const CastingOp<NormOp>& op, const Args<CastingOp<NormOp>>& t, Context& c) {
  Args<NormOp> p = t.producer;
  // The source has one pair of moments for each row.
  if (op.producer.group > 0) {
    run(op.producer, p, c);
    return run(Fp8CastOp{}, {p.y, t.y}, c);
  }
  const Caster caster(p.y, t.y, c);
  auto* moments = static_cast<RowMoments*>(c.launch.workspace);
  if (!op.keeps_result) p.y = {};
  launch_norm(op.producer, p, caster.amax(), moments, c);
  p.y ? caster.cast_stored(p.y)
      : caster.cast(Normalised{op.producer, p.sum ? p.sum : p.x, p.weight, p.bias, moments});
}

int64_t workspace(const NormBackwardOp& op, const Args<NormBackwardOp>& t, const Context& c) {
  BumpAllocator allocator;
  const NormPartials partials(Segments(t.x, op.forward.width_in(t.x.cols)), t, c.device, allocator);
  return allocator.used();
}

void run(const NormBackwardOp& op, const Args<NormBackwardOp>& t, Context& c) {
  with_type(t.x.dtype, [&]<class T>(T) { launch_norm_backward<T, false>(op, t, nullptr, c); });
}

int64_t workspace(const CastingOp<NormBackwardOp>& op, const Args<CastingOp<NormBackwardOp>>& t,
                  const Context& c) {
  return workspace(op.producer, t.producer, c);
}

// dx is always stored, because the residual stream goes on in bf16.
void run(const CastingOp<NormBackwardOp>& op, const Args<CastingOp<NormBackwardOp>>& t, Context& c) {
  const Caster caster(t.producer.dx, t.y, c);
  launch_norm_backward<Bf16, true>(op.producer, t.producer, caster.amax(), c);
  caster.cast_stored(t.producer.dx);
}

}  // namespace lathe::cuda
