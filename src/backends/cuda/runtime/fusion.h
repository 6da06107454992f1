#pragma once

#include <span>

#include "backends/cuda/runtime/context.h"

namespace lathe::cuda {

void launch_op(const Op& op, std::span<const Tensor> operands, const Launch& launch, Context& c);

// Launches a program, fusing into each matvec the norm before it and the ops after it. A block of a decoder
// becomes four matvecs and its attention, with a small matvec more for each matrix that has LoRA.
void launch_fused(std::span<const Instruction> program, Context& c);

// One Context::carveout for a whole decoding step. An SM has to drain before it divides its memory anew
// between shared memory and the L1 cache, so kernels that divide it differently cannot overlap.
int common_carveout(std::span<const Instruction> program, const Device& device);

}  // namespace lathe::cuda
