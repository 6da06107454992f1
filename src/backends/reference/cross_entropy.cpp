#include <cmath>

#include "backends/reference/kernels.h"
#include "backends/reference/matrix.h"

namespace lathe::reference {

void run(const LinearCrossEntropyOp& op, const Args<LinearCrossEntropyOp>& t) {
  const Matrix x = Matrix(t.x).rounded(op.compute_dtype), weight = Matrix(t.weight).rounded(op.compute_dtype);
  const Matrix raw_logits = x * weight.transposed();
  Matrix logits = t.logit_scale ? rescaled(raw_logits, t.logit_scale, t.logit_bias) : raw_logits;
  const double cap = op.logit_cap;
  if (cap > 0) logits.each([&](int64_t i, int64_t j) { logits(i, j) = cap * std::tanh(logits(i, j) / cap); });
  const double temperature = op.temperature;
  logits.each([&](int64_t i, int64_t j) { logits(i, j) /= temperature; });
  Matrix losses(x.rows, 1), d_logits(logits.rows, logits.cols);
  for (int64_t i = 0; i < x.rows; ++i) {
    const double scale = t.dx ? *t.scale.row(i) / temperature : 0;
    double largest = -HUGE_VAL, sum = 0;
    for (int64_t j = 0; j < logits.cols; ++j) largest = std::max(largest, logits(i, j));
    for (int64_t j = 0; j < logits.cols; ++j) sum += std::exp(logits(i, j) - largest);
    const int64_t target = index_at(t.targets, i);
    losses(i, 0) = largest + std::log(sum) - logits(i, target);
    for (int64_t j = 0; j < logits.cols; ++j) {
      d_logits(i, j) = scale * (std::exp(logits(i, j) - largest) / sum - (j == target ? 1 : 0));
      if (cap > 0) d_logits(i, j) *= 1 - std::pow(logits(i, j) * temperature / cap, 2);
    }
  }
  losses.store(t.losses);
  if (!t.dx) return;
  const Matrix d_raw_logits = t.logit_scale ? rescale_backward(raw_logits, d_logits,
                                                               {.scale = t.logit_scale,
                                                                .bias = t.logit_bias,
                                                                .d_scale = t.d_logit_scale,
                                                                .d_bias = t.d_logit_bias})
                                            : d_logits;
  (d_raw_logits * weight).store(t.dx);
  if (t.d_weight) (d_raw_logits.transposed() * x).add_to(t.d_weight);
}

}  // namespace lathe::reference
