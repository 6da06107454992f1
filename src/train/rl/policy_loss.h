#pragma once

#include <cstdint>
#include <optional>
#include <span>

namespace lathe {

struct PolicyLossOptions {
  double beta = 0;                     // weight of the KL divergence from the reference
  double epsilon = 0.2;                // ratios are clipped to [1 - epsilon, 1 + epsilon_high]
  std::optional<double> epsilon_high;  // default: `epsilon`
  std::optional<double> delta;         // caps the ratio where the advantage is negative
  bool ratio_by_sequence = false;      // GSPO: each token has the geometric mean of its answer's ratios
};

// Log-probabilities of one answer's tokens.
struct AnswerLogProbs {
  std::span<const float> policy, old;
  std::span<const float> reference;  // may be empty if beta is 0
};

// Sums over the answer's tokens.
struct PolicyLoss {
  double loss = 0, kl = 0;
  int64_t clipped = 0;
};

// PPO's clipped surrogate, plus beta times the k3 estimate of the KL divergence, weighted by the token's
// ratio. `weights` get minus the derivative of `scale` times that loss in each of the policy's
// log-probabilities.
PolicyLoss policy_loss(const PolicyLossOptions& options, double advantage, const AnswerLogProbs& log_probs,
                       double scale, std::span<float> weights);

}  // namespace lathe
