#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lathe {

// What a step or a validation reports. It is the same on all ranks.
struct Outcome {
  double loss = 0;
  std::vector<std::pair<std::string, double>> metrics;  // validation logs them as val_NAME
  std::string headline = {};                            // leads the line of the log

  std::optional<double> metric(std::string_view name) const {
    for (const auto& [key, value] : metrics) {
      if (key == name) return value;
    }
    return {};
  }
};

// An example of a micro-batch, after its forward pass. Both spans have an entry for each trained token.
struct ScoredExample {
  int64_t index = 0;  // in the StepBatch
  std::span<const float> log_probs;
  // Minus the derivative of the batch's summed loss in each log-probability, so 1 for cross-entropy. They
  // start as the example's weights. Changing them counts only if the plan has `weighs_tokens`.
  std::span<float> weights;
};

// The loss of one StepBatch, as a function of the policy's log-probabilities.
class Objective {
 public:
  virtual ~Objective() = default;

  // Sees each of this rank's examples once in each pass, a micro-batch at a time, in the order of their
  // indices. Passes count from 0. It must not call on other ranks.
  virtual void weigh(std::span<const ScoredExample> examples, int64_t pass) = 0;
  // Every rank calls it after the last pass, so it may sum over the ranks.
  virtual Outcome finish() = 0;
};

}  // namespace lathe
