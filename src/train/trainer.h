#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "runtime/executor.h"
#include "train/optimizer.h"
#include "train/plan.h"

namespace lathe {

// This rank's share of a step's examples, packed into as many micro-batches as on every other rank. Some may
// be empty. The counts are over all ranks.
struct PackedStep {
  std::vector<Batch> batches;
  int64_t tokens = 0;
  int64_t trained_tokens = 0;
  double squared_lengths = 0;
};

struct StepResult {
  double loss = 0;           // the mean over the step's trained tokens
  double gradient_norm = 0;  // not finite if the step was skipped
  int64_t weight_refreshes = 0;
};

// Asked between micro-batches. It must give every rank the same answer.
using StopSignal = std::function<bool()>;

// On many ranks, each makes the same calls with the same arguments, and gets the same results.
class Trainer {
 public:
  Trainer(DeviceContext& device, ParameterStore& store, TrainPlan plan, const TrainOptions& options);

  // The ranks get about the same number of tokens. Dropout depends on `step` and on each example's place in
  // `examples`, not on how they are shared out or packed.
  PackedStep pack_step(std::span<const Example> examples, int64_t step) const;
  // The ranks take turns, and each fetches only its own examples.
  PackedStep pack_step(int64_t count, const std::function<Example(int64_t place)>& fetch, int64_t step) const;

  // A step is launch() then finish(). In between, the host is free to pack the next one. If it is told to
  // stop, launch() returns false: the weights and the optimizer are unchanged, and no step may follow.
  bool launch(PackedStep step, double learning_rate, const StopSignal& stop = {});
  StepResult finish();

  // The mean loss over the trained tokens, without dropout. The plan must have had validation.
  double evaluate(std::span<const Example> examples) { return evaluate(examples, {}).value(); }
  // Nothing if it was told to stop.
  std::optional<double> evaluate(std::span<const Example> examples, const StopSignal& stop);

  Optimizer& optimizer() { return optimizer_; }

 private:
  struct Placed {
    const Example* example;
    int64_t place;
  };

  PackedStep pack_share(const std::vector<Placed>& share, int64_t step) const;

  Ranks& ranks_;
  ParameterStore& store_;
  uint64_t seed_;
  Executor executor_;
  std::optional<Executor> validator_;
  Optimizer optimizer_;
  int64_t trained_tokens_ = 0;
  int64_t refreshes_before_ = 0;
};

}  // namespace lathe
