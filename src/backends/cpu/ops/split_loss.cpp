#include <algorithm>
#include <cmath>

#include "backends/cpu/ops/kernels.h"

namespace lathe::cpu {

void run(const LogitStatsOp& op, const Args<LogitStatsOp>& t, Context& c) {
  const int64_t count = t.logits.cols;
  c.for_each(t.logits.rows, [&](int64_t row, int thread) {
    const float* logits = t.logits.row(row);
    const int64_t target = index_at(t.targets, row) - op.first_token;
    float* stats = t.stats.row(row);
    stats[0] = c.simd.largest(logits, count);
    stats[1] = static_cast<float>(
        c.simd.exponentiate(logits, stats[0], 1 / op.temperature, count, c.scratch(thread, count)));
    stats[2] = target >= 0 && target < count ? logits[target] : 0;
  });
}

void run(const LogitLossOp& op, const Args<LogitLossOp>& t, Context& c) {
  const int64_t rows = t.logits.rows, count = t.logits.cols;
  const float temperature = op.own.temperature;
  c.for_each(rows, [&](int64_t row, int thread) {
    float largest = -INFINITY, chosen = 0;
    double sum = 0;
    for (int64_t i = row; i < t.stats.rows; i += rows) largest = std::max(largest, t.stats.row(i)[0]);
    for (int64_t i = row; i < t.stats.rows; i += rows) {
      const float* stats = t.stats.row(i);
      sum += stats[1] * std::exp((static_cast<double>(stats[0]) - largest) / temperature);
      chosen += stats[2];
    }
    *t.losses.row(row) = static_cast<float>(std::log(sum) + (largest - chosen) / temperature);
    if (!t.d_logits) return;

    const float* logits = t.logits.row(row);
    const bool is_direct = t.d_logits.dtype == DType::f32 && op.logit_cap == 0;
    float* gradients = is_direct ? t.d_logits.row(row) : c.scratch(thread, count);
    const float slope = *t.scale.row(row) / temperature;
    const int64_t target = index_at(t.targets, row) - op.own.first_token;
    c.simd.exponentiate(logits, largest, 1 / temperature, count, gradients);
    c.simd.scale(gradients, static_cast<float>(slope / sum), count, gradients);
    if (target >= 0 && target < count) gradients[target] -= slope;
    if (is_direct) return;
    const float inverse_cap = op.logit_cap > 0 ? 1 / op.logit_cap : 0;
    for (int64_t j = 0; j < count; ++j) gradients[j] *= 1 - logits[j] * inverse_cap * logits[j] * inverse_cap;
    convert(t.d_logits.address(row, 0), t.d_logits.dtype, gradients, DType::f32, count);
  });
}

}  // namespace lathe::cpu
