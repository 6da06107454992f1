#pragma once

#include "backends/cpu/simd/softmax.h"

// The tanh cap on logits, and the sigmoid gate.
namespace lathe::cpu {
namespace {

LATHE_INLINE Vec tanh_of(Vec x) {
  // Near zero the closed form cancels, and the Taylor series is within 6e-8.
  const Vec square = x * x;
  Vec series = fma(square, splat(62 / 2835.f), splat(-17 / 315.f));
  series = fma(square, fma(square, series, splat(2 / 15.f)), splat(-1 / 3.f));
  return square < 0.09f ? fma(x * square, series, x) : 1 - 2 / (1 + exp(x + x));
}

void soft_cap(const float* x, float cap, int64_t count, float* y) {
  const float inverse = 1 / cap;
  each_vector(count, [=](auto at) { at.put(y, cap * tanh_of(at(x) * inverse)); });
}

// The cap's slope needs the capped logits, so the exponentials are computed twice and not stored over them.
float capped_cross_entropy(float* logits, float cap, float temperature, int64_t count, int64_t target,
                           const float* loss_scale) {
  constexpr int64_t kChunk = 1024;
  soft_cap(logits, cap, count, logits);
  const float row_max = largest(logits, count), chosen = logits[target], inverse = 1 / cap;
  const float sharpness = 1 / temperature;
  float unused[kChunk];
  double total = 0;
  for (int64_t first = 0; first < count; first += kChunk)
    total += exponentiate(logits + first, row_max, sharpness, min_of(kChunk, count - first), unused);
  if (loss_scale) {
    const auto factor = static_cast<float>(*loss_scale * sharpness / total);
    each_vector(count, [=](auto at) {
      const Vec capped = at(logits), share = capped * inverse;
      at.put(logits, exp((capped - row_max) * sharpness) * factor * fma(share, -share, splat(1)));
    });
    logits[target] -= *loss_scale * sharpness * (1 - chosen * inverse * chosen * inverse);
  }
  return static_cast<float>(__builtin_log(total) + (row_max - chosen) * sharpness);
}

void sigmoid_gate(const float* x, const float* gate, int64_t count, float* y) {
  each_vector(count, [=](auto at) { at.put(y, at(x) / (1 + exp(-at(gate)))); });
}

void sigmoid_gate_backward(const float* x, const float* gate, const float* dy, int64_t count, float* dx,
                           float* d_gate) {
  each_vector(count, [=](auto at) {
    const Vec sigmoid = 1 / (1 + exp(-at(gate))), gradient = at(dy) * sigmoid;
    at.put(d_gate, gradient * at(x) * (1 - sigmoid));
    at.put(dx, gradient);
  });
}

}  // namespace
}  // namespace lathe::cpu
