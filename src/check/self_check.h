#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backends/devices.h"
#include "check/trials.h"

// `lathe info --check`: does this device give the reference's results, and if not, which fast path is at
// fault?
namespace lathe {

// Opens the device anew, so that it reads the environment again. Throws InputError for a dtype that it lacks.
using OpenDevice = std::function<std::unique_ptr<DeviceContext>(DType compute_dtype)>;

struct TrialResult {
  Trial trial;
  double error = 0;
  std::string failure;              // what was thrown, if anything
  std::optional<FastPath> culprit;  // the trial passes with this turned off

  bool passed() const { return failure.empty() && error <= trial.tolerance(); }
};

// If the trial fails, it runs again with each of `fast_paths` turned off in turn. That changes the
// environment for a while, so no other thread may be reading it.
TrialResult run_trial(const Trial& trial, const OpenDevice& open, const std::vector<FastPath>& fast_paths);

}  // namespace lathe
