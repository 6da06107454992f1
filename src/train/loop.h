#pragma once

#include <functional>

#include "train/batch_source.h"
#include "train/trainer.h"

// The training loop. Every front end takes its steps through it.
namespace lathe {

struct StepReport {
  int64_t step = 0;
  double learning_rate = 0;
  TokenCounts counts;
  StepResult result;
  double seconds = 0;  // without the callbacks before and after the step
};

// All but the first may be empty. On many ranks, each must give every rank the same answer.
struct LoopCallbacks {
  std::function<double(int64_t step)> learning_rate;
  std::function<bool(int64_t step)> before_step;  // false stops the loop
  StopSignal stop;
  std::function<void()> before_update;  // the batch is ready, and from here on the weights may change
  std::function<void(const StepReport&)> after_step;
};

// Takes the steps numbered `first` to `last`. Returns false if it was stopped before the end.
bool run_steps(Trainer& trainer, const BatchSource& source, int64_t first, int64_t last,
               const LoopCallbacks& callbacks);

// For a caller that brings one batch at a time.
StepResult run_one_step(Trainer& trainer, const StepBatch& batch, int64_t step, double learning_rate);

}  // namespace lathe
