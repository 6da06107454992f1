#include "train/rl/policy_loss.h"

#include <algorithm>
#include <cmath>

namespace lathe {

PolicyLoss policy_loss(const PolicyLossOptions& options, double advantage, const AnswerLogProbs& log_probs,
                       double scale, std::span<float> weights) {
  const auto& [policy, old, reference] = log_probs;
  const double lowest = 1 - options.epsilon, highest = 1 + options.epsilon_high.value_or(options.epsilon);
  double mean_log_ratio = 0;
  for (size_t t = 0; t < policy.size(); ++t)
    mean_log_ratio += (double{policy[t]} - old[t]) / static_cast<double>(policy.size());

  PolicyLoss sums;
  for (size_t t = 0; t < policy.size(); ++t) {
    const double own_ratio = std::exp(double{policy[t]} - old[t]);
    const double ratio = options.ratio_by_sequence ? std::exp(mean_log_ratio) : own_ratio;
    // The surrogate is the lesser of these two, times the advantage. A bound has no gradient.
    const double capped = std::min(ratio, options.delta.value_or(ratio)),
                 clipped = std::clamp(ratio, lowest, highest);
    const double used = advantage > 0 ? std::min(capped, clipped) : std::max(capped, clipped);
    sums.loss -= used * advantage;
    sums.clipped += used != ratio && advantage != 0;
    // A sequence's ratio is in each of its T terms, and moves by 1/T of itself with each token.
    double weight = used == ratio ? ratio * advantage : 0;
    if (options.beta != 0) {
      const double x = double{reference[t]} - policy[t], kl = own_ratio * (std::expm1(x) - x);
      sums.kl += kl;
      sums.loss += options.beta * kl;
      weight += options.beta * own_ratio * x;
    }
    weights[t] = static_cast<float>(scale * weight);
  }
  return sums;
}

}  // namespace lathe
