#pragma once

#include <span>

#include "backends/cuda/runtime/context.h"

namespace lathe::cuda {

void launch_op(const Op& op, std::span<const Tensor> operands, const Launch& launch, Context& c);

// Launches a program, fusing into each matvec the norm before it and the ops after it. A block of a decoder
// becomes four matvecs and its attention.
void launch_fused(std::span<const Instruction> program, Context& c);

}  // namespace lathe::cuda
