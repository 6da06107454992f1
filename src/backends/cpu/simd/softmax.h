#pragma once

#include "backends/cpu/simd/elementwise.h"

namespace lathe::cpu {
namespace {

constexpr float kMinusInfinity = -__builtin_inff();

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
