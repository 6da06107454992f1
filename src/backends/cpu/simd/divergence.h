#pragma once

#include "backends/cpu/simd/softmax.h"

namespace lathe::cpu {
namespace {

// Summing in chunks keeps a long tail of tiny terms from being rounded away.
constexpr int64_t kDivergenceChunk = 1024;

// Of positive, normal numbers.
LATHE_INLINE Vec log_of(Vec x) {
  // x = m * 2^n with m from sqrt(1/2) to sqrt(2), and ln m = 2 atanh((m - 1) / (m + 1)).
  const Ints n = __builtin_bit_cast(Ints, as_bits(x) - 0x3f3504f3u) >> 23;
  const Vec m = as_floats(as_bits(x) - (__builtin_bit_cast(Bits, n) << 23));
  const Vec s = (m - 1) / (m + 1), square = s * s;
  Vec series = fma(square, splat(2 / 9.f), splat(2 / 7.f));
  series = fma(square, fma(square, fma(square, series, splat(2 / 5.f)), splat(2 / 3.f)), splat(2));
  return fma(__builtin_convertvector(n, Vec), splat(0.693147181f), s * series);
}

struct LogSoftmax {
  float row_max, sharpness, log_total;

  LogSoftmax(const float* logits, int64_t count, float temperature)
      : row_max(largest(logits, count)), sharpness(1 / temperature) {
    float unused[kDivergenceChunk];
    double total = 0;
    for (int64_t first = 0; first < count; first += kDivergenceChunk)
      total +=
          exponentiate(logits + first, row_max, sharpness, min_of(kDivergenceChunk, count - first), unused);
    log_total = static_cast<float>(__builtin_log(total));
  }

  LATHE_INLINE Vec operator()(Vec logits) const { return (logits - row_max) * sharpness - log_total; }
};

// A token's term of the loss, and the loss's derivative in its log p, up to a multiple of p.
struct DivergenceTerms {
  Vec loss, slope;
};

LATHE_INLINE DivergenceTerms divergence_terms(Vec log_p, Vec log_q, float beta) {
  const Vec gap = log_q - log_p;
  if (beta == 0) {
    const Vec q = exp(log_q);
    return {q * gap, -q};
  }
  const Vec p = exp(log_p);
  if (beta == 1) return {-p * gap, -p * gap};
  // log(m / p), from the larger of p and q, so that nothing overflows.
  const Vec ratio = exp(gap > 0 ? -gap : gap);
  const Vec mixed = max(gap, Vec{}) + log_of(gap > 0 ? (1 - beta) * ratio + beta : (1 - beta) + beta * ratio);
  const Vec of_student = (beta - 1) * p * mixed;
  return {fma(beta * exp(log_q), gap - mixed, of_student), of_student};
}

float divergence(const DivergenceRow& given, float* logits, float* teacher, const float* loss_scale) {
  const DivergenceRow row = given;
  const LogSoftmax log_p(logits, row.count, row.temperature), log_q(teacher, row.count, row.temperature);
  double loss = 0, total_slope = 0;
  for (int64_t first = 0; first < row.count; first += kDivergenceChunk) {
    Vec losses{}, slopes{};
    each_vector(min_of(kDivergenceChunk, row.count - first), [&](auto at) {
      const DivergenceTerms terms =
          divergence_terms(log_p(at(logits + first)), log_q(at(teacher + first)), row.beta);
      losses += at.keep(terms.loss);
      slopes += at.keep(terms.slope);
      at.put(teacher + first, terms.slope);
    });
    loss += sum_of(losses);
    total_slope += sum_of(slopes);
  }
  if (!loss_scale) return static_cast<float>(loss);
  const float factor = *loss_scale / row.temperature, inverse_cap = row.cap > 0 ? 1 / row.cap : 0;
  const auto total = static_cast<float>(total_slope);
  each_vector(row.count, [=](auto at) {
    const Vec own = at(logits), share = own * inverse_cap;
    at.put(logits, (at(teacher) - exp(log_p(own)) * total) * factor * fma(share, -share, splat(1)));
  });
  return static_cast<float>(loss);
}

}  // namespace
}  // namespace lathe::cpu
