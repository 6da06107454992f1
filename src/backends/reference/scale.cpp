#include <cmath>

#include "backends/reference/kernels.h"
#include "backends/reference/matrix.h"

namespace lathe::reference {

void run(const ScaleOp& op, const Args<ScaleOp>& t) {
  Matrix y(t.x);
  y.each([&](int64_t i, int64_t j) {
    y(i, j) *= static_cast<double>(op.factor) * (t.scalar ? *t.scalar.row(t.scalar.rows > 1 ? i : 0) : 1);
  });
  y.store(t.y);
}

void run(const QueryScaleOp& op, const Args<QueryScaleOp>& t) {
  Matrix y(t.qkv);
  y.each([&](int64_t i, int64_t j) {
    const int64_t periods = index_at(t.positions, i) / op.period;
    if (j < op.columns) y(i, j) *= 1 + op.beta * std::log1p(static_cast<double>(periods));
  });
  y.store(t.y);
}

void run(const SoftCapOp& op, const Args<SoftCapOp>& t) {
  Matrix y(t.x);
  y.each([&](int64_t i, int64_t j) { y(i, j) = op.cap * std::tanh(y(i, j) / op.cap); });
  y.store(t.y);
}

void run(const SigmoidGateOp&, const Args<SigmoidGateOp>& t) {
  Matrix y(t.x);
  const Matrix gate(t.gate);
  y.each([&](int64_t i, int64_t j) { y(i, j) /= 1 + std::exp(-gate(i, j / (y.cols / gate.cols))); });
  y.store(t.y);
}

void run(const SigmoidGateBackwardOp&, const Args<SigmoidGateBackwardOp>& t) {
  const Matrix x(t.x), gate(t.gate);
  Matrix dx(t.dy), d_gate(gate.rows, gate.cols);
  x.each([&](int64_t i, int64_t j) {
    const int64_t column = j / (x.cols / gate.cols);
    const double sigmoid = 1 / (1 + std::exp(-gate(i, column)));
    d_gate(i, column) += dx(i, j) * x(i, j) * sigmoid * (1 - sigmoid);
    dx(i, j) *= sigmoid;
  });
  dx.store(t.dx);
  d_gate.store(t.d_gate);
}

}  // namespace lathe::reference
