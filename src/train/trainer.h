#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "runtime/pipeline/pipeline.h"
#include "runtime/session.h"
#include "train/batch_source.h"
#include "train/optimizer.h"
#include "train/plan.h"
#include "train/step_packing.h"

namespace lathe {

struct StepResult {
  double loss = 0;           // the mean over the step's trained tokens, or what its objective reports
  double gradient_norm = 0;  // not finite if the step was skipped
  int64_t weight_refreshes = 0;
  double loss_scale = 1;           // that the step ran with
  bool could_lower_scale = false;  // then a gradient that is not finite may just be an fp16 overflow
  std::optional<double>
      balance_loss;  // of a mixture of experts, before its weight; `loss` does not include it
  // As in Outcome.
  std::vector<std::pair<std::string, double>> metrics = {};
  std::string headline = {};
};

enum class Weights : uint8_t { policy, reference };

// Asked between micro-batches, but not while any is in flight in a pipeline. It must give every rank the same
// answer.
using StopSignal = std::function<bool()>;

// The parts of a training step, which run_steps() puts together. On many ranks, each makes the same calls
// with the same arguments, and gets the same results.
class Trainer {
 public:
  Trainer(Session& session, TrainPlan plan, const TrainOptions& options);

  PackedStep pack_step(const StepBatch& batch, int64_t step) const;

  // A step is launch() then finish(). In between, the host is free to pack the next one. If it is told to
  // stop, launch() returns false: the weights and the optimizer are unchanged, and no step may follow.
  bool launch(PackedStep step, double learning_rate, const StopSignal& stop = {});
  StepResult finish();

  // The mean loss over the trained tokens, without dropout. The plan must have had validation.
  double evaluate(std::span<const Example> examples) {
    return evaluate(batch_of_examples(examples), {}).value().loss;
  }
  // The same, or what the batch's objective reports. These two give nothing if they were told to stop.
  std::optional<Outcome> evaluate(const StepBatch& batch, const StopSignal& stop);
  // By example, those of its trained tokens. The batch's objective is not called.
  std::optional<std::vector<std::vector<float>>> log_probs(const StepBatch& batch, Weights weights,
                                                           const StopSignal& stop);

  // Rebuilding derived weights may take all ranks, so this goes before work that only some of them have.
  void refresh_weights() { store_.refresh(); }
  Optimizer& optimizer() { return optimizer_; }

 private:
  // The sum of this rank's losses.
  std::optional<double> score(const PackedStep& step, Weights weights, const StopSignal& stop);
  // Of a number that the last stage of each replica has.
  double sum_over_replicas(double mine);

  const Mesh& mesh_;
  Pipeline pipeline_;
  ParameterStore& store_;
  uint64_t seed_;
  std::shared_ptr<Executor> executor_;
  std::shared_ptr<Executor> validator_, reference_;  // null if the plan had none
  Optimizer optimizer_;
  bool has_balance_loss_ = false;
  // Of the step in flight.
  std::shared_ptr<Objective> objective_;
  int64_t trained_tokens_ = 0;       // over all passes
  double earlier_passes_fault_ = 0;  // a gradient norm that was not finite

  int64_t refreshes_before_ = 0;
};

}  // namespace lathe
