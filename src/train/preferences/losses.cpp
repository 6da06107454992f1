#include "train/preferences/losses.h"

#include <algorithm>
#include <cmath>

namespace lathe {
namespace {

double logistic(double x) { return 1 / (1 + std::exp(-x)); }
double minus_log_logistic(double x) { return std::max(-x, 0.0) + std::log1p(std::exp(-std::abs(x))); }

AnswerLoss loss_of_difference(const DpoLossOptions& options, double difference) {
  const double beta = options.beta, x = beta * difference, flip = options.label_smoothing;
  switch (options.kind) {
    case DpoLoss::ipo: {
      const double gap = 1 / (2 * beta) - difference;
      return {gap * gap, 2 * gap};
    }
    case DpoLoss::hinge: return x >= 1 ? AnswerLoss() : AnswerLoss{1 - x, beta};
    case DpoLoss::robust:
      return {((1 - flip) * minus_log_logistic(x) - flip * minus_log_logistic(-x)) / (1 - 2 * flip),
              beta * ((1 - flip) * logistic(-x) + flip * logistic(x)) / (1 - 2 * flip)};
    case DpoLoss::sigmoid:
    case DpoLoss::sigmoid_norm: break;
  }
  return {minus_log_logistic(x), beta * logistic(-x)};
}

}  // namespace

PairLoss dpo_loss(const DpoLossOptions& options, AnswerScore chosen, AnswerScore rejected) {
  if (options.kind != DpoLoss::ipo && options.kind != DpoLoss::sigmoid_norm)
    chosen.tokens = rejected.tokens = 1;
  const auto [loss, slope] =
      loss_of_difference(options, chosen.log_ratio / chosen.tokens - rejected.log_ratio / rejected.tokens);
  return {loss, slope / chosen.tokens, slope / rejected.tokens};
}

AnswerLoss kto_loss(const KtoLossOptions& options, double log_ratio, double kl, bool is_desirable) {
  const double x = options.beta * (is_desirable ? log_ratio - kl : kl - log_ratio);
  const double weight = is_desirable ? options.desirable_weight : options.undesirable_weight;
  return {weight * logistic(-x), weight * options.beta * logistic(x) * logistic(-x)};
}

}  // namespace lathe
