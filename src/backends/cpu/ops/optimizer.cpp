#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "backends/cpu/ops/kernels.h"

namespace lathe::cpu {

void run(const SumOp& op, const Args<SumOp>& t, Context& c) {
  constexpr int64_t kChunk = 1024;  // short enough for a sum in f32
  std::array<double, 256> sums{};
  const int64_t grain = std::max<int64_t>(ceil_div(t.x.size(), sums.size()), 16 * kChunk);
  c.for_ranges(t.x.size(), grain, [&](int64_t begin, int64_t end, int) {
    double sum = 0;
    for (int64_t first = begin; first < end; first += kChunk) {
      const float* x = t.x.row(0) + first;
      const int64_t count = std::min(kChunk, end - first);
      sum += op.squares ? c.simd.dot(x, x, count) : std::accumulate(x, x + count, 0.0);
    }
    sums[begin / grain] = sum;
  });
  *t.total.row(0) += static_cast<float>(std::accumulate(sums.begin(), sums.end(), 0.0));
}

void run(const AdamWOp& op, const Args<AdamWOp>& t, Context& c) {
  const float norm = std::sqrt(*t.square_sum.row(0)) * op.gradient_scale;
  if (!std::isfinite(norm)) {
    std::fill_n(t.gradients.row(0), t.gradients.size(), 0.0f);
    return;
  }
  const auto update = [&](int64_t first, int64_t count, float weight_decay) {
    const AdamWStep step{
        .clip = op.gradient_scale * (op.max_norm > 0 ? std::min(1.0f, op.max_norm / (norm + 1e-6f)) : 1),
        .beta1 = op.beta1,
        .beta2 = op.beta2,
        .epsilon = op.epsilon,
        .step_size = static_cast<float>(op.learning_rate / (1 - std::pow(double{op.beta1}, op.step))),
        .variance_scale = static_cast<float>(1 / (1 - std::pow(double{op.beta2}, op.step))),
        .shrink = 1 - op.learning_rate * weight_decay};
    c.for_ranges(count, c.grain(count, 1 << 16, 1024), [&](int64_t begin, int64_t end, int) {
      const int64_t at = first + begin;
      c.simd.adamw(step, end - begin, t.weights.row(0) + at, t.gradients.row(0) + at, t.mean.row(0) + at,
                   t.variance.row(0) + at);
    });
  };
  update(0, op.decayed, op.weight_decay);
  update(op.decayed, t.weights.size() - op.decayed, 0);
}

}  // namespace lathe::cpu
