#pragma once

#include "checkpoints/save.h"
#include "runtime/device_context.h"

namespace lathe {

struct CalibrationOptions {
  Path text;
  int64_t tokens = 65536;  // the most to take from it
};

// Gives what `read` gives, but with the linear layers that are marked as quantized rounded by GPTQ, to values
// that `stored` holds. Parameters must be asked for in order: the text advances through the model as they
// are, so that each layer is fitted to the output of the rounded ones before it. `model`, `device` and
// `host` must outlive the result.
ParameterReader calibrated(ParameterReader read, const Model& model, DType stored,
                           const CalibrationOptions& options, DeviceContext& device, Backend& host);

}  // namespace lathe
