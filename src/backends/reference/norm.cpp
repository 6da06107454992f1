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

// [1, width]
Matrix full_weight(const NormOp& op, const Tensor& stored, int64_t width) {
  Matrix weight = stored ? Matrix(stored) : Matrix(1, width);
  weight.each([&](int64_t i, int64_t j) { weight(i, j) += op.weight_offset; });
  return weight;
}

// Of one group of columns.
void norm_backward(const NormOp& op, const Args<NormBackwardOp>& t) {
  const Normalised n = normalise(op, Matrix(t.x));
  const Matrix weight = full_weight(op, t.weight, t.x.cols), dy(t.dy), d_sum(t.d_sum);
  const auto width = static_cast<double>(dy.cols);
  Matrix dx(dy.rows, dy.cols), d_weight(1, dy.cols), d_bias(1, dy.cols), mean(dy.rows, 1), along(dy.rows, 1);
  dy.each([&](int64_t i, int64_t j) {
    d_weight(0, j) += dy(i, j) * n.values(i, j);
    d_bias(0, j) += dy(i, j);
    if (op.kind == NormKind::layer) mean(i, 0) += dy(i, j) * weight(0, j) / width;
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

}  // namespace

void run(const NormOp& op, const Args<NormOp>& t) {
  if (t.residual) run(AddOp{}, {t.x, t.residual, t.sum});
  const int64_t width = op.width_in(t.x.cols);
  const Matrix weight = full_weight(op, t.weight, width), bias(t.bias);
  for (int64_t first = 0; first < t.x.cols; first += width) {
    Matrix y = normalise(op, Matrix((t.residual ? t.sum : t.x).col_range(first, width))).values;
    y.each([&](int64_t i, int64_t j) { y(i, j) = y(i, j) * weight(0, j) + (t.bias ? bias(0, j) : 0); });
    y.store(t.y.col_range(first, width));
  }
}

void run(const NormBackwardOp& op, const Args<NormBackwardOp>& t) {
  const int64_t width = op.forward.width_in(t.x.cols);
  for (int64_t first = 0; first < t.x.cols; first += width) {
    const auto group = [&](const Tensor& whole) { return whole ? whole.col_range(first, width) : whole; };
    norm_backward(op.forward,
                  {group(t.x), t.weight, group(t.dy), group(t.d_sum), group(t.dx), t.d_weight, t.d_bias});
  }
}

void run(const HeadNormOp& op, const Args<HeadNormOp>& t) {
  Matrix(t.qkv).store(t.y);
  const auto part = [&](const HeadNormOp::Part& p, const Tensor& weight) {
    const Tensor y = t.y.col_range(p.first, p.cols);
    run(p.norm, {.x = y, .weight = weight, .y = y});
  };
  part(op.queries(t.query_weight), t.query_weight);
  part(op.keys(t.key_weight), t.key_weight);
  if (op.norms_values) part(op.values(), {});
}

void run(const HeadNormBackwardOp& op, const Args<HeadNormBackwardOp>& t) {
  Matrix(t.dy).store(t.d_qkv);
  const auto part = [&](const HeadNormOp::Part& p, const Tensor& weight, const Tensor& d_weight) {
    const Tensor dx = t.d_qkv.col_range(p.first, p.cols);
    run(NormBackwardOp{p.norm},
        {.x = t.qkv.col_range(p.first, p.cols), .weight = weight, .dy = dx, .dx = dx, .d_weight = d_weight});
  };
  part(op.forward.queries(t.query_weight), t.query_weight, t.d_query_weight);
  part(op.forward.keys(t.key_weight), t.key_weight, t.d_key_weight);
  if (op.forward.norms_values) part(op.forward.values(), {}, {});
}

}  // namespace lathe::reference
