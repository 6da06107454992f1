#include "train/preferences/answer_scores.h"

#include <fmt/format.h>

#include <cmath>
#include <numeric>

namespace lathe {
namespace {

double sum_of(std::span<const float> values) { return std::accumulate(values.begin(), values.end(), 0.0); }

}  // namespace

StepBatch batch_of_answers(std::vector<Example> examples, int64_t group) {
  StepBatch batch{.size = std::ssize(examples)};
  for (int64_t index = 0; group > 1 && index < batch.size; ++index) batch.groups.push_back(index / group);
  batch.at = [held = std::make_shared<const std::vector<Example>>(std::move(examples))](int64_t index) {
    return (*held)[index];
  };
  return batch;
}

std::vector<double> answer_log_probs(const RunContext& run, const StepBatch& batch, Weights weights) {
  const auto log_probs = run.trainer.log_probs(batch, weights, run.stop);
  if (!log_probs) throw StepStopped();
  std::vector<double> sums;
  for (const std::vector<float>& answer : *log_probs) sums.push_back(sum_of(answer));
  return sums;
}

std::optional<Outcome> unless_stopped(const std::function<std::optional<Outcome>()>& validate) {
  try {
    return validate();
  } catch (const StepStopped&) {
    return {};
  }
}

void AnswerScores::apply_slope(const ScoredExample& example, double slope) {
  for (float& weight : example.weights) weight *= static_cast<float>(slope);
}

AnswerScore AnswerScores::record(const ScoredExample& example) {
  log_ratios_[example.index] = sum_of(example.log_probs) - reference_[example.index];
  tokens_[example.index] = static_cast<double>(example.log_probs.size());
  return (*this)[example.index];
}

// Each entry is zero on all ranks but one.
void AnswerScores::gather(Ranks& ranks) {
  for (std::vector<double>* values : {&log_ratios_, &tokens_}) {
    const std::vector<std::vector<double>> all = ranks.all_gather(*values);
    for (size_t i = 0; i < size(); ++i) {
      (*values)[i] = 0;
      for (const std::vector<double>& theirs : all) (*values)[i] += theirs[i];
    }
  }
}

Outcome preference_outcome(double loss, double accuracy, double beta, const AnswerScores& scores,
                           const std::vector<bool>& preferred) {
  struct Side {
    double answers = 0, reward = 0, log_prob = 0;

    double mean(double sum) const { return answers > 0 ? sum / answers : NAN; }
  } chosen, rejected;
  for (size_t i = 0; i < scores.size(); ++i) {
    Side& side = preferred[i] ? chosen : rejected;
    ++side.answers;
    side.reward += beta * scores[i].log_ratio;
    side.log_prob += scores.log_prob(i);
  }
  const double margin = chosen.mean(chosen.reward) - rejected.mean(rejected.reward);
  return {loss,
          {{"reward_accuracy", accuracy},
           {"reward_margin", margin},
           {"reward_chosen", chosen.mean(chosen.reward)},
           {"reward_rejected", rejected.mean(rejected.reward)},
           {"logprob_chosen", chosen.mean(chosen.log_prob)},
           {"logprob_rejected", rejected.mean(rejected.log_prob)}},
          fmt::format("accuracy {:.3f}{}", accuracy,
                      std::isnan(margin) ? "" : fmt::format("  margin {:.3f}", margin))};
}

}  // namespace lathe
