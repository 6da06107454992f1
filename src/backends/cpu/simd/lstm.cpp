#include "backends/cpu/ops/lstm/lstm_cells.h"
#include "backends/cpu/simd/vec.h"

namespace lathe::cpu {
namespace {

// An activation is a chain of about 60 cycles, and the CPU looks too little ahead to overlap enough of them
// by itself. So this many are computed side by side, one instruction of each in turn.
constexpr int kChains = 4;

// Keeps NaN. Against a constant, GCC would compare and blend.
LATHE_INLINE Vec clamp(Vec x, Vec limit) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, -limit, _mm512_maskz_min_ps(0xffff, limit, x));
#elif defined(__AVX2__)
  return _mm256_max_ps(-limit, _mm256_min_ps(limit, x));
#else
  return max(-limit, limit < x ? limit : x);
#endif
}

// Replaces x[i] by its tanh if bit i of kTanh is set, and else by its sigmoid. With e = exp(2x) - 1, tanh is
// e / (e + 2), which does not cancel near zero. With e = exp(-x) - 1, the sigmoid is 1 / (e + 2). NaN stays.
template <unsigned kTanh, int kCount>
LATHE_INLINE void squash(Vec (&x)[kCount]) {
  constexpr float kLog2e = 1.44269504f, kRounder = 0x1.8p23f + 127;  // leaves an exponent in the low bits
  // (2^r - 1) / r to within 2^-26, for r in [-1/2, 1/2], from the highest power down.
  constexpr float kSeries[] = {1.54614478e-4f, 1.33908668e-3f, 9.61805694e-3f,
                               5.55035695e-2f, 0.240226507f,   0.693147182f};
  Vec power[kCount], series[kCount];
#pragma GCC unroll 4
  for (int i = 0; i < kCount; ++i) {
    const bool is_tanh = (kTanh >> i & 1) != 0;
    const Vec limit = splat(is_tanh ? 43 : 86), factor = splat(is_tanh ? 2 * kLog2e : -kLog2e);
    const Vec clamped = clamp(x[i], limit), shifted = fma(clamped, factor, splat(kRounder));
    x[i] = fma(clamped, factor, kRounder - shifted);
    power[i] = as_floats(as_bits(shifted) << 23);
    series[i] = splat(kSeries[0]);
  }
#pragma GCC unroll 5
  for (int term = 1; term < 6; ++term) {
#pragma GCC unroll 4
    for (int i = 0; i < kCount; ++i) series[i] = fma(series[i], x[i], splat(kSeries[term]));
  }
#pragma GCC unroll 4
  for (int i = 0; i < kCount; ++i) {
    const Vec e = fma(series[i], x[i] * power[i], power[i] - 1);
    x[i] = ((kTanh >> i & 1) != 0 ? e : splat(1)) / (e + 2);
  }
}

// Calls use(at, the tanh of `x` there) for each vector of a row.
template <class Use>
LATHE_INLINE void each_tanh(const float* x, int64_t count, Use use) {
  int64_t done = 0;
  for (; done + kChains * kLanes <= count; done += kChains * kLanes) {
    Vec values[kChains];
#pragma GCC unroll 4
    for (int i = 0; i < kChains; ++i) values[i] = load(x + done + i * kLanes);
    squash<~0u>(values);
#pragma GCC unroll 4
    for (int i = 0; i < kChains; ++i) use(Cursor<true>{done + i * kLanes, kLanes}, values[i]);
  }
  each_vector(
      count - done, [&](auto at) __attribute__((always_inline)) {
        at.index += done;
        Vec value[] = {at(x)};
        squash<~0u>(value);
        use(at, value[0]);
      });
}

void forward(const CellStep& step) {
  const CellStep s = step;  // a copy that stores cannot alias
  const int64_t n = s.hidden;
  each_vector(
      n, [&](auto at) __attribute__((always_inline)) {
        Vec z[4];
#pragma GCC unroll 4
        for (int gate = 0; gate < 4; ++gate) z[gate] = at(s.preactivations + gate * n);
        if (s.inputs) {
#pragma GCC unroll 4
          for (int gate = 0; gate < 4; ++gate) z[gate] += at(s.inputs + gate * n);
        }
#pragma GCC unroll 4
        for (int gate = 0; gate < 4; ++gate) z[gate] += at(s.bias + gate * n);
        squash<0b0100>(z);
        if (s.gates) {
#pragma GCC unroll 4
          for (int gate = 0; gate < 4; ++gate) at.put(s.gates + gate * n, z[gate]);
        }
        at.put(s.c, fma(z[1], at(s.c), z[0] * z[2]));
        at.put(s.output, z[3]);
      });
  each_tanh(
      s.c, n, [&](auto at, Vec tanh_c) __attribute__((always_inline)) {
        at.put(s.output, at(s.output) * tanh_c);
      });
}

void backward(const CellGradient& gradient) {
  const CellGradient s = gradient;
  const int64_t n = s.hidden;
  each_tanh(
      s.c, n, [&](auto at, Vec tanh_c) __attribute__((always_inline)) {
        const Vec i = at(s.gates), f = at(s.gates + n), g = at(s.gates + 2 * n), o = at(s.gates + 3 * n);
        const Vec d_tanh_c = at(s.d_output) * o;
        const Vec dc = at(s.dc) + d_tanh_c * (1 - tanh_c * tanh_c);
        const Vec d_gates[] = {dc * i * g * (1 - i),
                               s.previous_c ? dc * f * at(s.previous_c) * (1 - f) : Vec{},
                               dc * i * (1 - g * g), d_tanh_c * tanh_c * (1 - o)};
#pragma GCC unroll 4
        for (int gate = 0; gate < 4; ++gate) {
          at.put(s.d_bias + gate * n, at(s.d_bias + gate * n) + d_gates[gate]);
          for (float* to : s.d_gates) at.put(to + gate * n, d_gates[gate]);
        }
        at.put(s.dc, dc * f);
        if (s.output) at.put(s.output, o * tanh_c);
      });
}

}  // namespace

namespace LATHE_INSTRUCTION_SET {
extern constinit const CellKernels kCellKernels = {forward, backward};
}

}  // namespace lathe::cpu
