#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "data/examples/example.h"

namespace lathe {

// The examples of one optimizer step, over all ranks.
struct StepBatch {
  int64_t size = 0;
  std::function<Example(int64_t index)> at;
  // If the lengths differ, every rank reads all examples, to take about the same number of tokens. Otherwise
  // they go to the ranks round-robin, and each reads only its own.
  bool is_uneven = true;
  std::vector<double> weights;  // multiply each example's gradient; empty for all 1
};

// `examples` must outlive the result.
inline StepBatch batch_of_examples(std::span<const Example> examples, std::vector<double> weights = {}) {
  return {std::ssize(examples), [examples](int64_t index) { return examples[index]; }, true,
          std::move(weights)};
}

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
