#pragma once

#include <span>

#include "backends/backend.h"

namespace lathe::python::torch {

// Runs an op on PyTorch's memory: on its threads if `device` is kCpu, and else on that GPU's current stream.
void launch(int device, const Op& op, std::span<const Tensor> operands, const Limits& limits);

}  // namespace lathe::python::torch
