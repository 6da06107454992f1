#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "data/examples/example.h"
#include "train/objectives/objective.h"

namespace lathe {

// The examples of one step, over all ranks.
struct StepBatch {
  int64_t size = 0;  // with an objective it may be 0, and the gradient is then zero
  std::function<Example(int64_t index)> at;
  // If the lengths differ, every rank reads all examples, to take about the same number of tokens. Otherwise
  // they go to the ranks round-robin, and each reads only its own.
  bool is_uneven = true;
  std::vector<double> weights;  // multiply each example's gradient; empty for all 1

  // By example. Neighbours with the same number form a group, whose common start is computed once. Empty if
  // each is on its own.
  std::vector<int64_t> groups = {};
  bool keeps_groups_whole = false;  // in one micro-batch; otherwise one that is too long for that is split
  std::shared_ptr<Objective> objective = {};  // default: cross-entropy
  std::optional<double> divisor = {};         // of the summed loss; default: the number of trained tokens
  int64_t passes = 1;                         // optimizer updates that the step makes on this batch
};

// `examples` must outlive the result.
inline StepBatch batch_of_examples(std::span<const Example> examples, std::vector<double> weights = {}) {
  return {std::ssize(examples), [examples](int64_t index) { return examples[index]; }, true,
          std::move(weights)};
}

// An on-policy source throws this on every rank, if it was told to stop before its batch was ready.
struct StepStopped {};

// Where the training loop gets its examples.
struct BatchSource {
  // Called once for each step, in order, on every rank. The loop is done with one batch before it asks for
  // the next.
  std::function<StepBatch(int64_t step)> batch_for;
  // An on-policy source is asked only after the previous step has finished, so it may run the session's other
  // programs on the current weights. Any other source is prefetched: it is asked, and its batch packed, while
  // the device works on the previous step.
  bool on_policy = false;
};

}  // namespace lathe
