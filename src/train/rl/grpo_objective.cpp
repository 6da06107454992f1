#include "train/rl/grpo_objective.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

namespace lathe {

GrpoObjective::GrpoObjective(const PolicyLossOptions& options, std::vector<TrainedAnswer> answers,
                             const Totals& totals, Outcome rewards, Ranks& ranks)
    : options_(options),
      answers_(std::move(answers)),
      totals_(totals),
      rewards_(std::move(rewards)),
      ranks_(ranks) {}

void GrpoObjective::weigh(std::span<const ScoredExample> examples, int64_t pass) {
  for (const ScoredExample& example : examples) {
    TrainedAnswer& answer = answers_[example.index];
    if (pass == 0) {
      answer.old.assign(example.log_probs.begin(), example.log_probs.end());
      for (size_t t = 0; t < answer.old.size(); ++t)
        largest_gap_ = std::max<double>(largest_gap_, std::abs(answer.old[t] - answer.sampled[t]));
    }
    const PolicyLoss own =
        policy_loss(options_, answer.advantage, {example.log_probs, answer.old, answer.reference},
                    answer.scale, example.weights);
    sums_.loss += answer.scale * own.loss;
    sums_.kl += own.kl;
    sums_.clipped += own.clipped;
  }
}

Outcome GrpoObjective::finish() {
  const auto passes = static_cast<double>(totals_.passes);
  const double tokens = std::max(totals_.tokens, 1.0) * passes;
  Outcome outcome = rewards_;
  outcome.loss = ranks_.sum(sums_.loss) / totals_.divisor / passes;
  const double gap = ranks_.max(largest_gap_);
  outcome.metrics.emplace_back("logprob_gap", gap);
  outcome.headline += fmt::format("  gap {:.1g}", gap);
  if (options_.beta != 0) {
    outcome.metrics.emplace_back("kl", ranks_.sum(sums_.kl) / tokens);
    outcome.headline += fmt::format("  KL {:.3g}", outcome.metrics.back().second);
  }
  if (totals_.passes > 1)
    outcome.metrics.emplace_back("clip_ratio", ranks_.sum(static_cast<double>(sums_.clipped)) / tokens);
  return outcome;
}

}  // namespace lathe
