#include <cmath>

#include "backends/reference/kernels.h"
#include "backends/reference/matrix.h"

namespace lathe::reference {
namespace {

// Calls f(row, head, key, weight) for each query's softmax weight on each of the prompt's keys.
template <class Function>
void each_weight(const PrefixAttentionOp& op, const Matrix& qkv, const Matrix& prefix, Function f) {
  const Heads& heads = op.heads;
  std::vector<double> scores(prefix.rows);
  Matrix(qkv.rows, heads.query).each([&](int64_t row, int64_t head) {
    double largest = -HUGE_VAL, sum = 0;
    for (int64_t key = 0; key < prefix.rows; ++key) {
      scores[key] = 0;
      for (int64_t d = 0; d < heads.width; ++d) {
        scores[key] += op.scale * qkv(row, head * heads.width + d) *
                       prefix(key, heads.key_column(head / heads.group()) + d);
      }
      largest = std::max(largest, scores[key]);
    }
    for (const double score : scores) sum += std::exp(score - largest);
    for (int64_t key = 0; key < prefix.rows; ++key) f(row, head, key, std::exp(scores[key] - largest) / sum);
  });
}

// Before the gate.
Matrix attend(const PrefixAttentionOp& op, const Matrix& qkv, const Matrix& prefix) {
  const Heads& heads = op.heads;
  Matrix y(qkv.rows, heads.query_width());
  each_weight(op, qkv, prefix, [&](int64_t row, int64_t head, int64_t key, double weight) {
    for (int64_t d = 0; d < heads.width; ++d)
      y(row, head * heads.width + d) += weight * prefix(key, heads.value_column(head / heads.group()) + d);
  });
  return y;
}

}  // namespace

void run(const PrefixAttentionOp& op, const Args<PrefixAttentionOp>& t) {
  const Matrix gate(t.gate), prompted = attend(op, Matrix(t.qkv), Matrix(t.prefix));
  Matrix y(t.attended);
  y.each([&](int64_t i, int64_t j) { y(i, j) += gate(0, j / op.heads.width) * prompted(i, j); });
  y.store(t.y);
}

void run(const PrefixAttentionBackwardOp& op, const Args<PrefixAttentionBackwardOp>& t) {
  const Heads& heads = op.forward.heads;
  const Matrix qkv(t.qkv), prefix(t.prefix), gate(t.gate), dy(t.dy),
      prompted = attend(op.forward, qkv, prefix);
  Matrix d_qkv(t.d_earlier), d_prefix(prefix.rows, prefix.cols), d_gate(1, heads.query);
  dy.each([&](int64_t i, int64_t j) { d_gate(0, j / heads.width) += dy(i, j) * prompted(i, j); });
  each_weight(op.forward, qkv, prefix, [&](int64_t row, int64_t head, int64_t key, double weight) {
    const int64_t q = head * heads.width, k = heads.key_column(head / heads.group()),
                  v = heads.value_column(head / heads.group());
    double d_score = 0;
    for (int64_t d = 0; d < heads.width; ++d)
      d_score += dy(row, q + d) * (prefix(key, v + d) - prompted(row, q + d));
    d_score *= op.forward.scale * gate(0, head) * weight;
    for (int64_t d = 0; d < heads.width; ++d) {
      d_prefix(key, v + d) += gate(0, head) * weight * dy(row, q + d);
      d_prefix(key, k + d) += d_score * qkv(row, q + d);
      if (t.d_qkv) d_qkv(row, q + d) += d_score * prefix(key, k + d);
    }
  });
  d_qkv.store(t.d_qkv);
  d_prefix.store(t.d_prefix);
  d_gate.add_to(t.d_gate);
}

Matrix rescaled(Matrix x, const Tensor& scale, const Tensor& bias) {
  x.each([&](int64_t i, int64_t j) { x(i, j) = scale.row(0)[j] * (x(i, j) + bias.row(0)[j]); });
  return x;
}

Matrix rescale_backward(const Matrix& x, Matrix dy, const Args<RescaleBackwardOp>& t) {
  Matrix d_scale(1, x.cols), d_bias(1, x.cols);
  x.each([&](int64_t i, int64_t j) {
    d_scale(0, j) += dy(i, j) * (x(i, j) + t.bias.row(0)[j]);
    d_bias(0, j) += dy(i, j) *= t.scale.row(0)[j];
  });
  d_scale.add_to(t.d_scale);
  d_bias.add_to(t.d_bias);
  return dy;
}

void run(const RescaleOp&, const Args<RescaleOp>& t) { rescaled(Matrix(t.x), t.scale, t.bias).store(t.y); }

void run(const RescaleBackwardOp&, const Args<RescaleBackwardOp>& t) {
  rescale_backward(Matrix(t.x), Matrix(t.dy), t).store(t.dx);
}

}  // namespace lathe::reference
