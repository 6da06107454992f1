#pragma once

#include "backends/cpu/simd/elementwise.h"

namespace lathe::cpu {
namespace {

constexpr float kMinusInfinity = -__builtin_inff();

LATHE_INLINE Vec where_visible(const ScoreRow& row, int64_t index, Vec x, float hidden) {
  const Ints column = lane_numbers() + static_cast<int32_t>(index);
  return (column >= static_cast<int32_t>(row.first)) & (column < static_cast<int32_t>(row.end))
             ? x
             : splat(hidden);
}

void softmax_tile(const ScoreRow& tile_row, float* running_max, float* sum, float* output, int64_t width) {
  const ScoreRow row = tile_row;
  if (row.first >= row.end) {
    __builtin_memset(row.scores, 0, row.count * sizeof(float));
    return;
  }
  if (row.first > 0 || row.end < row.count) {
    for (int64_t i = 0; i < row.count; i += kLanes)
      store(row.scores + i, where_visible(row, i, load(row.scores + i), kMinusInfinity));
  }
  Vec maxima = splat(*running_max), total{};
  for (int64_t i = 0; i < row.count; i += kLanes) maxima = max(maxima, load(row.scores + i));
  const float row_max = max_of(maxima);
  for (int64_t i = 0; i < row.count; i += kLanes) {
    const Vec weights = exp(load(row.scores + i) - row_max);
    store(row.scores + i, weights);
    total += weights;
  }
  const float correction = exp(splat(*running_max - row_max))[0];
  scale(output, correction, width, output);
  *sum = *sum * correction + sum_of(total);
  *running_max = row_max;
}

void softmax_backward(const ScoreRow& tile_row, float logsumexp, float delta, float* gradients) {
  const ScoreRow row = tile_row;
  const bool all_visible = row.first <= 0 && row.end >= row.count;
  for (int64_t i = 0; i < row.count; i += kLanes) {
    const Vec weights = exp(load(row.scores + i) - logsumexp),
              d_scores = weights * (load(gradients + i) - delta);
    store(row.scores + i, all_visible ? weights : where_visible(row, i, weights, 0));
    store(gradients + i, all_visible ? d_scores : where_visible(row, i, d_scores, 0));
  }
}

float largest(const float* x, int64_t count) {
  Vec maxima = splat(kMinusInfinity);
  each_vector(count, [&](auto at) { maxima = max(maxima, at.keep(at(x), kMinusInfinity)); });
  return max_of(maxima);
}

double exponentiate(const float* x, float shift, float factor, int64_t count, float* y) {
  // Summing in chunks keeps a long tail of tiny terms from being rounded away.
  constexpr int64_t kChunk = 1024;
  double total = 0;
  for (int64_t first = 0; first < count; first += kChunk) {
    Vec sum{};
    each_vector(min_of(kChunk, count - first), [&](auto at) {
      const Vec weights = at.keep(exp((at(x + first) - shift) * factor));
      at.put(y + first, weights);
      sum += weights;
    });
    total += sum_of(sum);
  }
  return total;
}

float cross_entropy(float* logits, float temperature, int64_t count, int64_t target,
                    const float* loss_scale) {
  const float row_max = largest(logits, count), chosen = logits[target];
  const double total = exponentiate(logits, row_max, 1 / temperature, count, logits);
  if (loss_scale) {
    const float slope = *loss_scale / temperature;
    scale(logits, static_cast<float>(slope / total), count, logits);
    logits[target] -= slope;
  }
  return static_cast<float>(__builtin_log(total) + (row_max - chosen) / temperature);
}

}  // namespace
}  // namespace lathe::cpu
