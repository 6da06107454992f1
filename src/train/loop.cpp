#include "train/loop.h"

#include <utility>

#include "core/progress.h"

namespace lathe {

bool run_steps(Trainer& trainer, const BatchSource& source, int64_t first, int64_t last,
               const LoopCallbacks& callbacks) {
  PackedStep next;
  const auto fetch = [&](int64_t step) {
    if (step <= last) next = trainer.pack_step(source.batch_for(step), step);
  };
  if (!source.on_policy) fetch(first);
  for (int64_t step = first; step <= last; ++step) {
    if (callbacks.before_step && !callbacks.before_step(step)) return false;
    const Stopwatch clock;
    try {
      if (source.on_policy) {
        trainer.refresh_weights();
        fetch(step);
      }
    } catch (const StepStopped&) {
      return false;
    }
    if (callbacks.before_update) callbacks.before_update();
    StepReport report{step, callbacks.learning_rate(step), next.counts};
    if (!trainer.launch(std::exchange(next, {}), report.learning_rate, callbacks.stop)) return false;
    // If the next batch cannot be read, this step still ends, so that it can be saved.
    std::exception_ptr failure;
    try {
      if (!source.on_policy) fetch(step + 1);
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    report.result = trainer.finish();
    report.seconds = clock.seconds();
    if (callbacks.after_step) callbacks.after_step(report);
    if (failure) std::rethrow_exception(failure);
  }
  return true;
}

StepResult run_one_step(Trainer& trainer, const StepBatch& batch, int64_t step, double learning_rate) {
  StepResult result;
  run_steps(trainer, {.batch_for = [&](int64_t) { return batch; }, .on_policy = true}, step, step,
            {.learning_rate = [&](int64_t) { return learning_rate; },
             .after_step = [&](const StepReport& report) { result = report.result; }});
  return result;
}

}  // namespace lathe
