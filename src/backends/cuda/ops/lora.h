#pragma once

#include "backends/cuda/ops/kernels.h"

// LoRA needs no extra read-modify-write pass over a wide activation. Its update is written first, and the
// main matmul accumulates into it. Backward reads dy once, for two matmuls, and x once.
namespace lathe::cuda {

// Kernels take the slices as parameters.
constexpr int kMaxLoraSlices = 8;

// Computes `low`, if there are slices, and sets y to the bias plus LoRA's update. Either may be absent.
void begin_output(const Lora& lora, const Args<LinearOp>& t, Context& c);
int64_t lora_workspace(const Lora& lora, const Args<LinearOp>& t);

// Adds to LoRA's gradients, and sets dx to LoRA's term of it.
void lora_backward(const Lora& lora, const Args<LinearBackwardOp>& t, Context& c);
int64_t lora_workspace(const Lora& lora, const Args<LinearBackwardOp>& t);

}  // namespace lathe::cuda
