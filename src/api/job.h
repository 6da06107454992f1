#pragma once

#include <functional>

#include "lathe/training.h"
#include "train/run.h"

namespace lathe::api {

// Opens the device and calls `job`, which must read `run` only then: it gets the signal to stop by which an
// exception from `poll` ends the run with a checkpoint.
Finetuned run_job(RunOptions& run, const std::function<RunResult(DeviceContext&)>& job,
                  const Hardware& hardware, const Poll& poll);

}  // namespace lathe::api
