#include <algorithm>
#include <cmath>

#include "backends/reference/kernels.h"
#include "backends/reference/matrix.h"

namespace lathe::reference {

void run(const LogitStatsOp& op, const Args<LogitStatsOp>& t) {
  const Matrix logits(t.logits);
  Matrix stats(logits.rows, LogitStatsOp::kColumns);
  for (int64_t i = 0; i < logits.rows; ++i) {
    stats(i, 0) = -HUGE_VAL;
    for (int64_t j = 0; j < logits.cols; ++j) stats(i, 0) = std::max(stats(i, 0), logits(i, j));
    for (int64_t j = 0; j < logits.cols; ++j) {
      stats(i, 1) += std::exp((logits(i, j) - stats(i, 0)) / op.temperature);
      if (op.first_token + j == index_at(t.targets, i)) stats(i, 2) = logits(i, j);
    }
  }
  stats.store(t.stats);
}

void run(const LogitLossOp& op, const Args<LogitLossOp>& t) {
  const Matrix logits(t.logits), stats(t.stats);
  const double temperature = op.own.temperature;
  Matrix losses(logits.rows, 1), d_logits(logits.rows, logits.cols);
  for (int64_t i = 0; i < logits.rows; ++i) {
    double largest = -HUGE_VAL, sum = 0, chosen = 0;
    for (int64_t row = i; row < stats.rows; row += logits.rows) largest = std::max(largest, stats(row, 0));
    for (int64_t row = i; row < stats.rows; row += logits.rows) {
      sum += stats(row, 1) * std::exp((stats(row, 0) - largest) / temperature);
      chosen += stats(row, 2);
    }
    losses(i, 0) = std::log(sum) + (largest - chosen) / temperature;
    for (int64_t j = 0; t.d_logits && j < logits.cols; ++j) {
      const double probability = std::exp((logits(i, j) - largest) / temperature) / sum;
      const bool is_target = op.own.first_token + j == index_at(t.targets, i);
      d_logits(i, j) = *t.scale.row(i) / temperature * (probability - (is_target ? 1 : 0));
      if (op.logit_cap > 0) d_logits(i, j) *= 1 - std::pow(logits(i, j) / op.logit_cap, 2);
    }
  }
  losses.store(t.losses);
  if (t.d_logits) d_logits.store(t.d_logits);
}

}  // namespace lathe::reference
