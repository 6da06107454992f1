#pragma once

#include <vector>

#include "dist/ranks.h"
#include "train/objectives/objective.h"
#include "train/rl/policy_loss.h"

namespace lathe {

// One of the samples that a step trains.
struct TrainedAnswer {
  double advantage = 0;
  double scale = 1;              // of its loss, before the step's divisor
  std::vector<float> sampled;    // the sampler's log-probabilities
  std::vector<float> reference;  // empty if beta is 0
  std::vector<float> old;        // the trainer's in the first pass, on the rank that trains it
};

// The loss of one step's samples. What it reports are means over the passes.
class GrpoObjective : public Objective {
 public:
  struct Totals {
    double divisor = 1;  // of the loss
    double tokens =
        0;  // of all answers that count, also those that are not trained as they have no advantage
    int64_t passes = 1;
  };

  // `rewards` is what the step reports besides the loss.
  GrpoObjective(const PolicyLossOptions& options, std::vector<TrainedAnswer> answers, const Totals& totals,
                Outcome rewards, Ranks& ranks);

  void weigh(std::span<const ScoredExample> examples, int64_t pass) override;
  Outcome finish() override;

 private:
  PolicyLossOptions options_;
  std::vector<TrainedAnswer> answers_;
  Totals totals_;
  Outcome rewards_;
  Ranks& ranks_;
  PolicyLoss sums_;
  double largest_gap_ = 0;
};

}  // namespace lathe
