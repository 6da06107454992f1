#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/reference/kernels.h"

namespace lathe::reference {

void run(const RouteOp& op, const Args<RouteOp>& t) {
  const Matrix logits(t.logits);
  Matrix gates(logits.rows, op.top), logsumexp(logits.rows, 1);
  int32_t* choices = t.choices.row<int32_t>(0);
  for (int64_t i = 0; i < logits.rows; ++i) {
    const auto key = [&](int32_t e) { return std::isnan(logits(i, e)) ? -HUGE_VAL : logits(i, e); };
    std::vector<int32_t> order(logits.cols);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](int32_t a, int32_t b) { return key(a) > key(b); });
    std::copy_n(order.begin(), op.top, choices + i * op.top);
    const auto logsumexp_of = [&](int64_t count) {
      double sum = 0;
      for (int64_t j = 0; j < count; ++j) sum += std::exp(logits(i, order[j]) - logits(i, order[0]));
      return logits(i, order[0]) + std::log(sum);
    };
    logsumexp(i, 0) = logsumexp_of(logits.cols);
    const double denominator = op.renormalise ? logsumexp_of(op.top) : logsumexp(i, 0);
    for (int64_t j = 0; j < op.top; ++j) gates(i, j) = std::exp(logits(i, order[j]) - denominator);
  }
  gates.store(t.gates);
  logsumexp.store(t.logsumexp);

  int32_t row = 0;
  for (int64_t e = 0; e <= logits.cols; ++e) {
    *t.routes.bounds.row<int32_t>(e) = row;
    for (int32_t slot = 0; slot < logits.rows * op.top; ++slot) {
      if (choices[slot] != e) continue;
      *t.routes.slots.row<int32_t>(row) = slot;
      t.routes.rows.row<int32_t>(0)[slot] = row++;
    }
  }
}

void run(const RouteBackwardOp& op, const Args<RouteBackwardOp>& t) {
  const Matrix logits(t.logits), gates(t.gates), logsumexp(t.logsumexp), d_gates(t.d_gates),
      d_probabilities(t.d_probabilities);
  Matrix d_logits(logits.rows, logits.cols);
  for (int64_t i = 0; i < logits.rows; ++i) {
    const int32_t* choices = t.choices.row<int32_t>(i);
    std::vector<double> all(logits.cols), chosen(logits.cols);
    for (int64_t e = 0; e < logits.cols; ++e) all[e] = std::exp(logits(i, e) - logsumexp(i, 0));
    for (int64_t j = 0; j < gates.cols; ++j) chosen[choices[j]] = gates(i, j);
    const auto through_softmax = [&](const std::vector<double>& softmax, int64_t output, double gradient) {
      for (int64_t e = 0; e < logits.cols; ++e)
        d_logits(i, e) += gradient * softmax[output] * ((e == output ? 1 : 0) - softmax[e]);
    };
    for (int64_t j = 0; j < gates.cols; ++j)
      through_softmax(op.forward.renormalise ? chosen : all, choices[j], d_gates(i, j));
    for (int64_t e = 0; e < d_probabilities.cols; ++e) through_softmax(all, e, d_probabilities(0, e));
  }
  d_logits.store(t.d_logits);
}

void run(const ExpertLoadOp&, const Args<ExpertLoadOp>& t) {
  const Matrix logits(t.logits), logsumexp(t.logsumexp);
  Matrix load = t.earlier ? Matrix(t.earlier) : Matrix(2, logits.cols);
  for (int64_t e = 0; e < logits.cols; ++e)
    load(0, e) += static_cast<double>(index_at(t.bounds, e + 1) - index_at(t.bounds, e));
  logits.each([&](int64_t i, int64_t e) { load(1, e) += std::exp(logits(i, e) - logsumexp(i, 0)); });
  load.store(t.load);
}

void run(const BalanceLossOp& op, const Args<BalanceLossOp>& t) {
  const Matrix load(t.load), scale(t.scale);
  double tokens = 0, share = 0;
  for (int64_t e = 0; e < load.cols; ++e) tokens += load(0, e) / static_cast<double>(op.top);
  scale.each([&](int64_t i, int64_t j) { share += std::abs(scale(i, j)); });
  Matrix total(1, 1), d_probabilities(1, load.cols);
  for (int64_t e = 0; e < load.cols; ++e) {
    const double slope = static_cast<double>(load.cols) * load(0, e) / (tokens * tokens);
    total(0, 0) += static_cast<double>(t.scale.size()) * slope * load(1, e);
    d_probabilities(0, e) = op.weight * share * slope;
  }
  total.add_to(t.total);
  d_probabilities.store(t.d_probabilities);
}

}  // namespace lathe::reference
