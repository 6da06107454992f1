#pragma once

#include "backends/cpu/simd/shuffles.h"
#include "backends/cpu/vector_kernels.h"

namespace lathe::cpu {
namespace {

void add(const float* a, const float* b, int64_t count, float* y) {
  each_vector(count, [=](auto at) { at.put(y, at(a) + at(b)); });
}

void scale(const float* x, float factor, int64_t count, float* y) {
  each_vector(count, [=](auto at) { at.put(y, at(x) * factor); });
}

float dot(const float* a, const float* b, int64_t count) {
  Vec sum{};
  each_vector(count, [&](auto at) { sum = fma(at(a), at(b), sum); });
  return sum_of(sum);
}

void dropout(const float* x, const DropoutMask& row_mask, int64_t first_column, int64_t count, float* y) {
  const DropoutMask mask = row_mask;
  each_vector(count, [=](auto at) {
    const Bits columns = __builtin_bit_cast(Bits, lane_numbers()) +
                         static_cast<uint32_t>(mask.first_column + first_column + at.index);
    at.put(y, dropout_bits(mask.stream, columns) < mask.threshold ? Vec{} : at(x) * mask.kept);
  });
}

void rotate(const float* x, const float* table, float sine_sign, int64_t half, int64_t width, int64_t heads,
            float* y) {
  for (int64_t head = 0; head < heads; ++head, x += width, y += width) {
    each_vector(half, [=](auto at) {
      const Vec cosine = at(table), sine = at(table + half) * sine_sign, first = at(x), second = at(x + half);
      at.put(y, fma(first, cosine, -second * sine));
      at.put(y + half, fma(second, cosine, first * sine));
    });
  }
}

struct Point {
  Vec value, slope;
};

template <Activation kFunction>
LATHE_INLINE Point evaluate(Vec x) {
  if constexpr (kFunction == Activation::relu) {
    return {x <= 0 ? Vec{} : x, x <= 0 ? Vec{} : splat(1)};
  } else if constexpr (kFunction == Activation::gelu) {
    // Abramowitz and Stegun 7.1.26: erfc to within 1.5e-7.
    const Vec t = 1 / fma(max(x, -x), splat(0.3275911f * 0.70710678f), splat(1)), bell = exp(-0.5f * x * x);
    Vec series = fma(t, splat(1.061405429f), splat(-1.453152027f));
    series = fma(t, fma(t, fma(t, series, splat(1.421413741f)), splat(-0.284496736f)), splat(0.254829592f));
    const Vec tail = 0.5f * t * series * bell, below = x < 0 ? tail : 1 - tail;
    return {x * below, fma(x * 0.39894228f, bell, below)};
  } else {
    // Both are x * sigmoid(u).
    constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;
    constexpr bool kSilu = kFunction == Activation::silu;
    const Vec u = kSilu ? x : x * fma(x * x, splat(kCubic), splat(kLinear));
    const Vec sigmoid = 1 / (1 + exp(-u)), value = x * sigmoid;
    const Vec rate = kSilu ? value : value * fma(x * x, splat(3 * kCubic), splat(kLinear));
    return {value, fma(rate, 1 - sigmoid, sigmoid)};
  }
}

// Calls body(cursor, point) along a row.
template <class Body>
LATHE_INLINE void each_point(Activation function, const float* x, int64_t count, Body body) {
  switch (function) {
    case Activation::silu:
      return each_vector(count, [=](auto at) { body(at, evaluate<Activation::silu>(at(x))); });
    case Activation::gelu_tanh:
      return each_vector(count, [=](auto at) { body(at, evaluate<Activation::gelu_tanh>(at(x))); });
    case Activation::gelu:
      return each_vector(count, [=](auto at) { body(at, evaluate<Activation::gelu>(at(x))); });
    case Activation::relu:
      return each_vector(count, [=](auto at) { body(at, evaluate<Activation::relu>(at(x))); });
  }
}

template <class Output>
[[gnu::flatten]] void activate(Activation function, const float* x, const float* up, int64_t count,
                               Output* y) {
  each_point(function, x, count,
             [=](auto at, const Point& point) { write_at(at, y, up ? point.value * at(up) : point.value); });
}

[[gnu::flatten]] void activate_backward(Activation function, const float* x, const float* up, const float* dy,
                                        int64_t count, float* dx, float* d_up) {
  each_point(function, x, count, [=](auto at, const Point& point) {
    const Vec gradient = at(dy);
    at.put(dx, gradient * (up ? point.slope * at(up) : point.slope));
    if (up) at.put(d_up, gradient * point.value);
  });
}

void rescale(const RescaleRow& row, const float* x, float* y) {
  const RescaleRow r = row;
  each_vector(r.width, [=](auto at) { at.put(y, at(r.scale) * (at(x) + at(r.bias))); });
}

void rescale_backward(const RescaleRow& row, const float* x, const float* dy, float* dx, float* d_scale,
                      float* d_bias) {
  const RescaleRow r = row;
  each_vector(r.width, [=](auto at) {
    const Vec upstream = at(dy), gradient = upstream * at(r.scale);
    at.put(d_scale, fma(upstream, at(x) + at(r.bias), at(d_scale)));
    at.put(d_bias, at(d_bias) + gradient);
    at.put(dx, gradient);
  });
}

void adamw(const AdamWStep& step, int64_t count, float* weights, float* gradients, float* mean,
           float* variance) {
  const AdamWStep s = step;
  each_vector(count, [=](auto at) {
    const Vec g = at(gradients) * s.clip;
    const Vec m = fma(at(mean), splat(s.beta1), g * (1 - s.beta1));
    const Vec v = fma(at(variance), splat(s.beta2), g * g * (1 - s.beta2));
    at.put(weights,
           fma(at(weights), splat(s.shrink), -s.step_size * m / (sqrt(v * s.variance_scale) + s.epsilon)));
    at.put(mean, m);
    at.put(variance, v);
    at.put(gradients, Vec{});
  });
}

}  // namespace
}  // namespace lathe::cpu
