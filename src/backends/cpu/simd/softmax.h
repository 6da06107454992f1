#pragma once

#include "backends/cpu/simd/elementwise.h"

namespace lathe::cpu {
namespace {

constexpr float kNever = -__builtin_inff();

LATHE_INLINE Vec where_visible(const ScoreRow& row, int64_t index, Vec x, float hidden) {
  const Ints place = lane_numbers() + static_cast<int32_t>(index);
  return (place >= static_cast<int32_t>(row.first)) & (place < static_cast<int32_t>(row.end)) ? x
                                                                                              : splat(hidden);
}

void softmax_tile(const ScoreRow& tile_row, float* running_peak, float* sum, float* output, int64_t width) {
  const ScoreRow row = tile_row;
  if (row.first >= row.end) {
    __builtin_memset(row.scores, 0, row.count * sizeof(float));
    return;
  }
  if (row.first > 0 || row.end < row.count) {
    for (int64_t i = 0; i < row.count; i += kLanes)
      store(row.scores + i, where_visible(row, i, load(row.scores + i), kNever));
  }
  Vec peaks = splat(*running_peak), total{};
  for (int64_t i = 0; i < row.count; i += kLanes) peaks = max(peaks, load(row.scores + i));
  const float peak = max_of(peaks);
  for (int64_t i = 0; i < row.count; i += kLanes) {
    const Vec weights = exp(load(row.scores + i) - peak);
    store(row.scores + i, weights);
    total += weights;
  }
  const float shrink = exp(splat(*running_peak - peak))[0];
  scale(output, shrink, width, output);
  *sum = *sum * shrink + sum_of(total);
  *running_peak = peak;
}

void softmax_backward(const ScoreRow& tile_row, float logsumexp, float expected, float* gradients) {
  const ScoreRow row = tile_row;
  const bool all_visible = row.first <= 0 && row.end >= row.count;
  for (int64_t i = 0; i < row.count; i += kLanes) {
    const Vec weights = exp(load(row.scores + i) - logsumexp),
              d_scores = weights * (load(gradients + i) - expected);
    store(row.scores + i, all_visible ? weights : where_visible(row, i, weights, 0));
    store(gradients + i, all_visible ? d_scores : where_visible(row, i, d_scores, 0));
  }
}

float largest(const float* x, int64_t count) {
  Vec peaks = splat(kNever);
  each_vector(count, [&](auto at) { peaks = max(peaks, at.keep(at(x), kNever)); });
  return max_of(peaks);
}

double exponentiate(const float* x, float shift, float factor, int64_t count, float* y) {
  // Summing in stretches keeps a long tail of tiny terms from being rounded away.
  constexpr int64_t kStretch = 1024;
  double total = 0;
  for (int64_t first = 0; first < count; first += kStretch) {
    Vec sum{};
    each_vector(least(kStretch, count - first), [&](auto at) {
      const Vec weights = at.keep(exp((at(x + first) - shift) * factor));
      at.put(y + first, weights);
      sum += weights;
    });
    total += sum_of(sum);
  }
  return total;
}

float cross_entropy(float* logits, int64_t count, int64_t target, const float* loss_scale) {
  const float peak = largest(logits, count), chosen = logits[target];
  const double total = exponentiate(logits, peak, 1, count, logits);
  if (loss_scale) {
    scale(logits, static_cast<float>(*loss_scale / total), count, logits);
    logits[target] -= *loss_scale;
  }
  return static_cast<float>(__builtin_log(total) + (peak - chosen));
}

}  // namespace
}  // namespace lathe::cpu
