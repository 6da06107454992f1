#include <cmath>

#include "backends/reference/kernels.h"
#include "backends/reference/matrix.h"

namespace lathe::reference {
namespace {

struct Normalised {
  Matrix values;
  Matrix rstd;  // [rows, 1]
};

Normalised normalise(const NormOp& op, const Matrix& x) {
  Normalised result{x, Matrix(x.rows, 1)};
  const auto width = static_cast<double>(x.cols);
  for (int64_t i = 0; i < x.rows; ++i) {
    double mean = 0, variance = 0;
    for (int64_t j = 0; j < x.cols && op.kind == NormKind::layer; ++j) mean += x(i, j) / width;
    for (int64_t j = 0; j < x.cols; ++j) variance += std::pow(x(i, j) - mean, 2) / width;
    result.rstd(i, 0) = 1 / std::sqrt(variance + op.epsilon);
    for (int64_t j = 0; j < x.cols; ++j) result.values(i, j) = (x(i, j) - mean) * result.rstd(i, 0);
  }
  return result;
}

}  // namespace

void run(const NormOp& op, const Args<NormOp>& t) {
  if (t.residual) run(AddOp{}, {t.x, t.residual, t.sum});
  Matrix y = normalise(op, Matrix(t.residual ? t.sum : t.x)).values;
  const Matrix weight(t.weight), bias(t.bias);
  y.each([&](int64_t i, int64_t j) { y(i, j) = y(i, j) * weight(0, j) + (t.bias ? bias(0, j) : 0); });
  y.store(t.y);
}

void run(const NormBackwardOp& op, const Args<NormBackwardOp>& t) {
  const Normalised n = normalise(op.forward, Matrix(t.x));
  const Matrix weight(t.weight), dy(t.dy), d_sum(t.d_sum);
  const auto width = static_cast<double>(dy.cols);
  Matrix dx(dy.rows, dy.cols), d_weight(1, dy.cols), d_bias(1, dy.cols), mean(dy.rows, 1), along(dy.rows, 1);
  dy.each([&](int64_t i, int64_t j) {
    d_weight(0, j) += dy(i, j) * n.values(i, j);
    d_bias(0, j) += dy(i, j);
    if (op.forward.kind == NormKind::layer) mean(i, 0) += dy(i, j) * weight(0, j) / width;
    along(i, 0) += dy(i, j) * weight(0, j) * n.values(i, j) / width;
  });
  dx.each([&](int64_t i, int64_t j) {
    dx(i, j) = (dy(i, j) * weight(0, j) - mean(i, 0) - n.values(i, j) * along(i, 0)) * n.rstd(i, 0);
    if (t.d_sum) dx(i, j) += d_sum(i, j);
  });
  dx.store(t.dx);
  d_weight.add_to(t.d_weight);
  d_bias.add_to(t.d_bias);
}

void run(const HeadNormOp& op, const Args<HeadNormOp>& t) {
  const Heads& heads = op.heads;
  Matrix(t.qkv).store(t.y);
  for (int64_t head = 0; head < heads.query + heads.key_value; ++head) {
    const Tensor y = t.y.col_range(head * heads.width, heads.width);
    run(NormOp{NormKind::rms, op.epsilon},
        {.x = y, .weight = head < heads.query ? t.query_weight : t.key_weight, .y = y});
  }
}

void run(const HeadNormBackwardOp& op, const Args<HeadNormBackwardOp>& t) {
  const Heads& heads = op.forward.heads;
  Matrix(t.dy).store(t.d_qkv);
  for (int64_t head = 0; head < heads.query + heads.key_value; ++head) {
    const bool query = head < heads.query;
    const Tensor dx = t.d_qkv.col_range(head * heads.width, heads.width);
    run(NormBackwardOp{{NormKind::rms, op.forward.epsilon}},
        {.x = t.qkv.col_range(head * heads.width, heads.width),
         .weight = query ? t.query_weight : t.key_weight,
         .dy = dx,
         .dx = dx,
         .d_weight = query ? t.d_query_weight : t.d_key_weight});
  }
}

}  // namespace lathe::reference
