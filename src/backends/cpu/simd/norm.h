#pragma once

#include "backends/cpu/simd/shuffles.h"
#include "backends/cpu/vector_kernels.h"

namespace lathe::cpu {
namespace {

struct Moments {
  float mean, rstd;
};

// Recomputed in backward: the row is in cache anyway, so saving them would gain nothing.
LATHE_INLINE Moments moments_of(const NormRow& row, const float* x) {
  Vec sum{}, squares{};
  if (row.centre) each_vector(row.width, [&](auto at) { sum += at(x); });
  const float mean = sum_of(sum) / static_cast<float>(row.width);
  each_vector(row.width, [&](auto at) {
    const Vec centred = at.keep(at(x) - mean);
    squares = fma(centred, centred, squares);
  });
  return {mean, 1 / __builtin_sqrtf(sum_of(squares) / static_cast<float>(row.width) + row.epsilon)};
}

LATHE_INLINE auto weights_of(const NormRow& row) {
  return [weight = row.weight, offset = row.weight_offset](auto at) {
    return (weight ? at(weight) : Vec{}) + offset;
  };
}

template <class Output>
void norm(const NormRow& row, const float* x, const float* bias, Output* y) {
  const Moments m = moments_of(row, x);
  const auto weight = weights_of(row);
  each_vector(row.width, [=](auto at) {
    write_at(at, y, fma((at(x) - m.mean) * m.rstd, weight(at), bias ? at(bias) : Vec{}));
  });
}

void norm_backward(const NormRow& row, const float* x, const float* dy, const float* d_sum, float* dx,
                   float* d_weight, float* d_bias) {
  const Moments m = moments_of(row, x);
  const auto weight = weights_of(row);
  Vec total{}, along{};
  each_vector(row.width, [&](auto at) {
    const Vec normalised = (at(x) - m.mean) * m.rstd, gradient = at(dy), scaled = gradient * weight(at);
    total += scaled;
    along = fma(scaled, normalised, along);
    if (d_weight) at.put(d_weight, fma(gradient, normalised, at(d_weight)));
    if (d_bias) at.put(d_bias, gradient + at(d_bias));
  });
  const float offset = row.centre ? sum_of(total) / static_cast<float>(row.width) : 0;
  const float slope = sum_of(along) / static_cast<float>(row.width) * m.rstd;
  each_vector(row.width, [=](auto at) {
    const Vec own = fma(at(x) - m.mean, splat(-slope), fma(at(dy), weight(at), splat(-offset)));
    at.put(dx, fma(own, splat(m.rstd), d_sum ? at(d_sum) : Vec{}));
  });
}

}  // namespace
}  // namespace lathe::cpu
