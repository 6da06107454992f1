#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "runtime/session.h"
#include "train/batch_source.h"
#include "train/optimizer.h"
#include "train/plan.h"

namespace lathe {

// Of one step, over all ranks.
struct TokenCounts {
  int64_t tokens = 0;
  int64_t trained_tokens = 0;
  double squared_lengths = 0;  // summed over the examples
};

// This rank's share of a step's examples, packed into micro-batches for gradient accumulation. Every rank has
// the same number of them, so some may be empty.
struct PackedStep {
  std::vector<Batch> batches;
  TokenCounts counts;
};

struct StepResult {
  double loss = 0;           // the mean over the step's trained tokens
  double gradient_norm = 0;  // not finite if the step was skipped
  int64_t weight_refreshes = 0;
  double loss_scale = 1;           // that the step ran with
  bool could_lower_scale = false;  // then a gradient that is not finite may just be an fp16 overflow
  std::optional<double>
      balance_loss;  // of a mixture of experts, before its weight; `loss` does not include it
};

// Asked between micro-batches. It must give every rank the same answer.
using StopSignal = std::function<bool()>;

// The parts of a training step, which run_steps() puts together. On many ranks, each makes the same calls
// with the same arguments, and gets the same results.
class Trainer {
 public:
  Trainer(Session& session, TrainPlan plan, const TrainOptions& options);

  // Dropout depends on `step` and on each example's index, not on how the examples are shared out or packed.
  PackedStep pack_step(const StepBatch& batch, int64_t step) const;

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
  Ranks& ranks_;
  ParameterStore& store_;
  uint64_t seed_;
  std::shared_ptr<Executor> executor_;
  std::shared_ptr<Executor> validator_;  // null if the plan had no validation
  Optimizer optimizer_;
  int64_t trained_tokens_ = 0;
  int64_t refreshes_before_ = 0;
};

}  // namespace lathe
