#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/ops/kernels.h"

namespace lathe::cuda {
namespace {

__global__ void sum_kernel(const float* x, int64_t count, bool squares, float* partials) {
  const int64_t step = int64_t{gridDim.x} * thread_count() * kPack;
  Floats sums;
  for (int64_t at = (int64_t{blockIdx.x} * thread_count() + thread_index()) * kPack; at < count; at += step) {
    const Floats values = load(x + at, count - at);
#pragma unroll
    for (int i = 0; i < kPack; ++i) sums[i] += squares ? values[i] * values[i] : values[i];
  }
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kPack; ++i) sum += sums[i];
  sum = block_reduce(sum);
  if (thread_index() == 0) partials[blockIdx.x] = sum;
}

// The corrections are 1 / (1 - beta^step).
__global__ void adamw_kernel(Packs packs, AdamWOp op, float mean_correction, float variance_correction,
                             const float* square_sum, float* weights, float* gradients, float* means,
                             float* variances) {
  const Packs::Position p = packs.mine();
  if (p.count == 0) return;
  const float norm = sqrtf(*square_sum) * op.gradient_scale;
  if (!(norm < INFINITY)) return store(gradients + p.col, p.count, Floats{});
  const float factor = op.gradient_scale * (op.max_norm > 0 ? fminf(1, op.max_norm / (norm + 1e-6f)) : 1);
  const Floats gradient = load(gradients + p.col, p.count);
  Floats weight = load(weights + p.col, p.count), mean = load(means + p.col, p.count),
         variance = load(variances + p.col, p.count);
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    const float g = gradient[i] * factor, decay = p.col + i < op.decayed ? op.weight_decay * weight[i] : 0;
    mean[i] = op.beta1 * mean[i] + (1 - op.beta1) * g;
    variance[i] = op.beta2 * variance[i] + (1 - op.beta2) * g * g;
    weight[i] -=
        op.learning_rate *
        (mean[i] * mean_correction / (sqrtf(variance[i] * variance_correction) + op.epsilon) + decay);
  }
  store(gradients + p.col, p.count, Floats{});
  store(weights + p.col, p.count, weight);
  store(means + p.col, p.count, mean);
  store(variances + p.col, p.count, variance);
}

}  // namespace

void run(const SumOp& op, const Args<SumOp>& t, Context& c) {
  Grid grid = Packs(1, t.x.size()).grid();
  grid.x = std::min<int64_t>(grid.x, 8 * c.device.sm_count);
  const Tensor partials = Tensor::dense(c.scratch, grid.x, 1);
  launch(c, sum_kernel, grid, t.x.row(0), t.x.size(), op.squares, partials.row(0));
  sum_partials(partials, t.total, Write::add, c);
}

void run(const AdamWOp& op, const Args<AdamWOp>& t, Context& c) {
  const auto correction = [&](double beta) {
    return static_cast<float>(1 / (1 - std::pow(beta, static_cast<double>(op.step))));
  };
  const Packs packs(1, t.weights.size());
  launch(c, adamw_kernel, packs.grid(), packs, op, correction(op.beta1), correction(op.beta2),
         t.square_sum.row(0), t.weights.row(0), t.gradients.row(0), t.mean.row(0), t.variance.row(0));
}

}  // namespace lathe::cuda
