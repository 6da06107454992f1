#pragma once

#include "backends/cpu/context.h"
#include "backends/cpu/matmul/matmul.h"
#include "ops/nn/linear.h"
#include "ops/operands.h"

// The low-rank part of a linear op, in f32 even if x is stored in bf16. The add_* functions serve as matmul
// epilogues.
namespace lathe::cpu {

void project_down(Context& c, const Lora& lora, const Args<LinearOp>& t);
void add_lora_output(Context& c, const Lora& lora, const Args<LinearOp>& t, const Block& block);

// d_low: [tokens, slices * rank], the gradient before the scale is applied in forward.
void project_gradient_down(Context& c, const Lora& lora, const Args<LinearBackwardOp>& t,
                           const Tensor& d_low);
void add_lora_input_gradient(Context& c, const Lora& lora, const Args<LinearBackwardOp>& t,
                             const Tensor& d_low, const Block& block, int thread);
void add_lora_gradients(Context& c, const Lora& lora, const Args<LinearBackwardOp>& t, const Tensor& d_low);

}  // namespace lathe::cpu
