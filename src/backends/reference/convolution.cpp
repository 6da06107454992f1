#include <cmath>

#include "backends/reference/kernels.h"
#include "backends/reference/matrix.h"

namespace lathe::reference {
namespace {

// One sequence of a convolution. `state` is the row that it continues from, or is absent.
struct ConvSequence {
  const CausalConvOp& op;
  const Matrix &x, &weight, &bias;
  int64_t begin;
  Tensor state;

  // The row may lie up to taps - 1 before the sequence.
  double input(int64_t row, int64_t c) const {
    if (row >= begin) return x(row, c) * (op.gated ? x(row, 2 * op.channels + c) : 1);
    return state ? state.row(0)[(row - begin + op.taps - 1) * op.channels + c] : 0;
  }
  double sum(int64_t row, int64_t c) const {
    double z = bias.rows > 0 ? bias(0, c) : 0;
    for (int64_t k = 0; k < op.taps; ++k) z += weight(0, c * op.taps + k) * input(row - op.taps + 1 + k, c);
    return z;
  }
  double gate(int64_t row, int64_t c) const { return op.gated ? x(row, op.channels + c) : 1; }
  // What z is multiplied by.
  double silu_factor(double z) const { return op.silu ? 1 / (1 + std::exp(-z)) : 1; }
};

}  // namespace

void run(const CausalConvOp& op, const Args<CausalConvOp>& t) {
  const Matrix x(t.x), weight(t.weight), bias(t.bias);
  for (int64_t s = 0; s + 1 < t.offsets.rows; ++s) {
    const int64_t begin = index_at(t.offsets, s), end = index_at(t.offsets, s + 1);
    if (begin == end) continue;
    const Tensor state = t.state ? t.state.row_range(index_at(t.slots, s), 1) : Tensor{};
    const ConvSequence sequence{op,   x,     weight,
                                bias, begin, state && index_at(t.positions, begin) > 0 ? state : Tensor{}};
    Matrix y(end - begin, t.y.cols), last(1, op.state_width());
    y.each([&](int64_t i, int64_t c) {
      const double z = sequence.sum(begin + i, c);
      y(i, c) = z * sequence.silu_factor(z) * sequence.gate(begin + i, c);
    });
    last.each([&](int64_t, int64_t j) {
      last(0, j) = sequence.input(end - op.taps + 1 + j / op.channels, j % op.channels);
    });
    y.store(t.y.row_range(begin, y.rows));
    last.store(state);
  }
}

void run(const CausalConvBackwardOp& backward, const Args<CausalConvBackwardOp>& t) {
  const CausalConvOp& op = backward.forward;
  const Matrix x(t.x), weight(t.weight), bias(t.bias), dy(t.dy);
  Matrix dx(x.rows, x.cols), d_weight(1, weight.cols), d_bias(1, op.channels);
  for (int64_t s = 0; s + 1 < t.offsets.rows; ++s) {
    const ConvSequence sequence{op, x, weight, bias, index_at(t.offsets, s), {}};
    for (int64_t row = sequence.begin; row < index_at(t.offsets, s + 1); ++row) {
      for (int64_t c = 0; c < op.channels; ++c) {
        const double z = sequence.sum(row, c), factor = sequence.silu_factor(z);
        const double dz = dy(row, c) * sequence.gate(row, c) * factor * (1 + z * (1 - factor));
        if (op.gated) dx(row, op.channels + c) = dy(row, c) * z * factor;
        d_bias(0, c) += dz;
        for (int64_t k = 0, from = row - op.taps + 1; k < op.taps; ++k, ++from) {
          if (from < sequence.begin) continue;
          const double du = dz * weight(0, c * op.taps + k);
          d_weight(0, c * op.taps + k) += dz * sequence.input(from, c);
          dx(from, c) += du * (op.gated ? x(from, 2 * op.channels + c) : 1);
          if (op.gated) dx(from, 2 * op.channels + c) += du * x(from, c);
        }
      }
    }
  }
  dx.store(t.dx);
  d_weight.add_to(t.d_weight);
  d_bias.add_to(t.d_bias);
}

}  // namespace lathe::reference
