#pragma once

#include <optional>
#include <vector>

#include "train/objectives/setup.h"
#include "train/preferences/losses.h"

// What DPO and KTO share: each answer's log-probability under the policy and under the reference.
namespace lathe {

// The examples go in groups of `group`, each with one prompt.
StepBatch batch_of_answers(std::vector<Example> examples, int64_t group = 1);

// By example, summed over its trained tokens. Throws StepStopped if the run was told to stop.
std::vector<double> answer_log_probs(const RunContext& run, const StepBatch& batch, Weights weights);

// Nothing if `validate` throws StepStopped.
std::optional<Outcome> unless_stopped(const std::function<std::optional<Outcome>()>& validate);

// The scores of a batch's answers, which each rank fills in for its own.
class AnswerScores {
 public:
  explicit AnswerScores(std::vector<double> reference)
      : reference_(std::move(reference)), log_ratios_(reference_.size()), tokens_(reference_.size()) {}

  // Multiplies the example's weights, which hold its sign, by the slope.
  static void apply_slope(const ScoredExample& example, double slope);

  AnswerScore record(const ScoredExample& example);
  // Afterwards every rank has all of them, so what follows does not depend on the ranks or the micro-batches.
  void gather(Ranks& ranks);

  size_t size() const { return reference_.size(); }
  AnswerScore operator[](size_t index) const { return {log_ratios_[index], tokens_[index]}; }
  double log_prob(size_t index) const { return log_ratios_[index] + reference_[index]; }

 private:
  std::vector<double> reference_, log_ratios_, tokens_;
};

// A mean is NaN if no answer counts toward it.
Outcome preference_outcome(double loss, double accuracy, double beta, const AnswerScores& scores,
                           const std::vector<bool>& preferred);

}  // namespace lathe
