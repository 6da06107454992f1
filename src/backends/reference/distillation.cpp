#include <algorithm>
#include <cmath>

#include "backends/reference/kernels.h"
#include "backends/reference/matrix.h"

namespace lathe::reference {
namespace {

Matrix capped_logits(const Matrix& x, const Matrix& weight, double cap) {
  Matrix logits = x * weight.transposed();
  if (cap > 0) logits.each([&](int64_t i, int64_t j) { logits(i, j) = cap * std::tanh(logits(i, j) / cap); });
  return logits;
}

Matrix tempered_log_softmax(Matrix logits, double temperature) {
  for (int64_t i = 0; i < logits.rows; ++i) {
    double largest = -HUGE_VAL, sum = 0;
    for (int64_t j = 0; j < logits.cols; ++j) largest = std::max(largest, logits(i, j));
    for (int64_t j = 0; j < logits.cols; ++j) sum += std::exp((logits(i, j) - largest) / temperature);
    for (int64_t j = 0; j < logits.cols; ++j)
      logits(i, j) = (logits(i, j) - largest) / temperature - std::log(sum);
  }
  return logits;
}

// One token's term of the divergence, and the term's derivative in log p.
struct DivergenceTerm {
  double loss, slope;
};

DivergenceTerm divergence_term(double log_p, double log_q, double beta) {
  const double p = std::exp(log_p), q = std::exp(log_q);
  if (beta == 0) return {q * (log_q - log_p), -q};
  if (beta == 1) return {p * (log_p - log_q), p * (log_p - log_q + 1)};
  const double top = std::max(log_p, log_q);
  const double log_m = top + std::log((1 - beta) * std::exp(log_p - top) + beta * std::exp(log_q - top));
  const double of_student = (1 - beta) * p * (log_p - log_m);
  return {beta * q * (log_q - log_m) + of_student, of_student};
}

}  // namespace

void run(const DistillationOp& op, const Args<DistillationOp>& t) {
  const auto rounded = [&](const Tensor& tensor) { return Matrix(tensor).rounded(op.compute_dtype); };
  const double temperature = op.divergence.temperature, cap = op.logit_cap;
  const Matrix x = rounded(t.x), weight = rounded(t.weight), logits = capped_logits(x, weight, cap);
  const Matrix log_p = tempered_log_softmax(logits, temperature);
  const Matrix log_q = tempered_log_softmax(
      capped_logits(rounded(t.teacher_x), rounded(t.teacher_weight), op.teacher_cap), temperature);
  Matrix losses(x.rows, 1), total_slopes(x.rows, 1), d_logits(logits.rows, logits.cols);
  d_logits.each([&](int64_t i, int64_t j) {
    const DivergenceTerm term = divergence_term(log_p(i, j), log_q(i, j), op.divergence.beta);
    losses(i, 0) += term.loss;
    total_slopes(i, 0) += d_logits(i, j) = term.slope;
  });
  losses.store(t.losses);
  if (!t.dx) return;
  d_logits.each([&](int64_t i, int64_t j) {
    d_logits(i, j) =
        (d_logits(i, j) - std::exp(log_p(i, j)) * total_slopes(i, 0)) * *t.scale.row(i) / temperature;
    if (cap > 0) d_logits(i, j) *= 1 - std::pow(logits(i, j) / cap, 2);
  });
  (d_logits * weight).store(t.dx);
  if (t.d_weight) (d_logits.transposed() * x).add_to(t.d_weight);
}

}  // namespace lathe::reference
