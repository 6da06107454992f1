#pragma once

#include "backends/cpu/simd/shuffles.h"
#include "backends/cpu/vector_kernels.h"

namespace lathe::cpu {
namespace {

void sum_rows(const float* x, int64_t x_row, const int32_t* rows, const float* factors, int64_t count,
              int64_t width, float* y) {
  each_vector(width, [=](auto at) {
    Vec sum{};
    for (int64_t i = 0; i < count; ++i)
      sum = fma(at(x + rows[i] * x_row), splat(factors ? factors[i] : 1), sum);
    at.put(y, sum);
  });
}

// The gates and ups of `count` pairs, as they are and clamped. NaN stays NaN.
struct ClampedPairs {
  Vec raw_gate, raw_up, gate, up, sigmoid;

  LATHE_INLINE ClampedPairs(const float* pairs, int64_t count, float alpha, float limit) {
    constexpr std::make_integer_sequence<int, kLanes> kAll;
    const auto part = [=](int64_t first) {
      const int64_t left = 2 * count - first;
      return as_bits(left >= kLanes ? load(pairs + first)
                     : left > 0     ? load_first(pairs + first, left)
                                    : Vec{});
    };
    const Bits low = part(0), high = part(kLanes);
    raw_gate = as_floats(every_other<0>(low, high, kAll));
    raw_up = as_floats(every_other<1>(low, high, kAll));
    gate = raw_gate > limit ? splat(limit) : raw_gate;
    up = raw_up > limit ? splat(limit) : raw_up < -limit ? splat(-limit) : raw_up;
    sigmoid = 1 / (1 + exp(-alpha * gate));
  }
};

void clamped_swiglu(float alpha, float limit, const float* x, int64_t count, float* y) {
  each_vector(count, [=](auto at) {
    const ClampedPairs p(x + 2 * at.index, at.count, alpha, limit);
    at.put(y, (p.up + 1) * p.gate * p.sigmoid);
  });
}

void clamped_swiglu_backward(float alpha, float limit, const float* x, const float* dy, int64_t count,
                             float* dx) {
  each_vector(count, [=](auto at) {
    const ClampedPairs p(x + 2 * at.index, at.count, alpha, limit);
    const Vec gradient = at(dy) * p.sigmoid;
    const Vec d_gate =
        p.raw_gate > limit ? Vec{} : gradient * (p.up + 1) * (1 + alpha * p.gate * (1 - p.sigmoid));
    const Vec d_up = max(p.raw_up, -p.raw_up) > limit ? Vec{} : gradient * p.gate;
    for (int i = 0; i < at.count; ++i) {
      dx[2 * (at.index + i)] = d_gate[i];
      dx[2 * (at.index + i) + 1] = d_up[i];
    }
  });
}

}  // namespace
}  // namespace lathe::cpu
