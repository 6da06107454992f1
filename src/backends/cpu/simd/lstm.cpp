#include "backends/cpu/ops/lstm/lstm_cells.h"
#include "backends/cpu/simd/vec.h"

namespace lathe::cpu {
namespace {

LATHE_INLINE Vec logistic(Vec x) { return 1 / (1 + exp(-x)); }

// Near zero the general form cancels, and the series is exact to f32.
LATHE_INLINE Vec tanh(Vec x) {
  const Vec square = x * x;
  const Vec series = fma(square, fma(square, splat(-17 / 315.f), splat(2 / 15.f)), splat(-1 / 3.f));
  return square < 0.04f ? fma(x * square, series, x) : 1 - 2 / (1 + exp(x + x));
}

// Two loops, because each iteration of a single one would be too long a dependency chain for the CPU to
// overlap with the next.
void forward(const CellStep& step) {
  const CellStep s = step;  // a copy that stores cannot alias
  const int64_t n = s.hidden;
  each_vector(
      n, [&](auto at) __attribute__((always_inline)) {
#pragma GCC unroll 4
        for (int gate = 0; gate < 4; ++gate) {
          Vec z = at(s.preactivations + gate * n);
          if (s.inputs) z += at(s.inputs + gate * n);
          z += at(s.bias + gate * n);
          at.put(s.gates + gate * n, gate == 2 ? tanh(z) : logistic(z));
        }
      });
  each_vector(
      n, [&](auto at) __attribute__((always_inline)) {
        const Vec c = fma(at(s.gates + n), at(s.c), at(s.gates) * at(s.gates + 2 * n));
        at.put(s.c, c);
        at.put(s.output, at(s.gates + 3 * n) * tanh(c));
      });
}

void backward(const CellGradient& gradient) {
  const CellGradient s = gradient;
  const int64_t n = s.hidden;
  each_vector(
      n, [&](auto at) __attribute__((always_inline)) {
        const Vec i = at(s.gates), f = at(s.gates + n), g = at(s.gates + 2 * n), o = at(s.gates + 3 * n);
        const Vec tanh_c = tanh(at(s.c)), d_tanh_c = at(s.d_output) * o;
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
