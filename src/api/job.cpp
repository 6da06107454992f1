#include "api/job.h"

#include "api/options.h"
#include "core/interruption.h"

namespace lathe::api {

Finetuned run_job(RunOptions& run, const std::function<RunResult(DeviceContext&)>& job,
                  const Hardware& hardware, const Poll& poll) {
  DeviceContext device(device_options(hardware));
  // Until the loop first asks, there is nothing to save, and an exception may pass straight through.
  std::optional<InterruptionScope> downloads(std::in_place, poll);
  std::exception_ptr interruption;
  run.should_stop = [&] {
    downloads.reset();
    try {
      if (poll && !interruption) poll();
    } catch (...) {
      interruption = std::current_exception();
    }
    return interruption != nullptr;
  };
  const RunResult result = job(device);
  if (interruption) std::rethrow_exception(interruption);
  Finetuned done{result.steps,         result.loss,   result.validation_loss,  result.test_loss,
                 result.stopped_early, result.report, result.validation_metric};
  if (result.best) {
    done.best_step = result.best->step;
    done.best_val_loss = result.best->loss;
    done.best_val_metric = result.best->metric;
  }
  done.out_of_patience = result.out_of_patience;
  done.got_worse = result.got_worse;
  return done;
}

}  // namespace lathe::api
