#pragma once

#include "ops/experts/route.h"

namespace lathe {

// A stack of experts is packed only if each has a multiple of this many rows, so that it starts a panel.
constexpr int64_t kPackedExpertRows = 64;

// A grouped matmul: each routed row goes through the linear layer of its expert e, rounded as in LinearOp.
//   low = lora_scale * input * A_e^T
//   output = input * W_e^T + bias_e + low * B_e
// Without `gates`, x has a row for each token, which its routed rows read, and y has the routed rows. With
// them it is the other way round: y is the sum of a token's outputs, each times its gate.
//
// weight: [experts * out, in], which may be int8 or int4. bias: [1, experts * out]. LoRA's two are laid out
// as in PEFT: lora_a is [experts * rank, in], and lora_b [rank * experts, out], of which B_e is the rows e,
// e + experts, and so on. low: [routed rows, rank]. bias and LoRA are optional.
//
// A tensor rank's `experts` are only some of the router's. The outputs and gradients of the others are zeros.
struct ExpertLinearOp {
  DType compute_dtype = DType::f32;
  int64_t experts = 1, top = 1;
  float lora_scale = 1;
  int64_t first_expert = 0, other_experts = 0;

  int64_t all_experts() const { return experts + other_experts; }

  static constexpr std::string_view kName = "expert_linear";
  template <class T>
  struct Operands {
    Read<T> x, gates;
    Routes<Read<T>> routes;
    Weight<T> weight;
    Read<T> bias;
    LowRankWeight<T> lora_a, lora_b;
    Written<T> y, low;
  };
};

// Each gradient is optional; the two of LoRA come together. `weight` is present only with dx, and so is
// d_gates, which is the dot product of x and its gradient before the gate. So no expert's output is saved.
struct ExpertLinearBackwardOp {
  ExpertLinearOp forward;

  static constexpr std::string_view kName = "expert_linear_backward";
  template <class T>
  struct Operands {
    Read<T> x, gates;
    Routes<Read<T>> routes;
    BackwardWeight<T> weight;
    Read<T> bias;
    LowRankWeight<T> lora_a, lora_b;
    Read<T> low, dy;
    Written<T> dx, d_gates;
    WeightGradient<T> d_weight;
    Updated<T> d_bias;
    WeightGradient<T> d_lora_a, d_lora_b;
  };
};

// The operands of either op, with the bounds of its own experts only.
template <class Operands>
Operands with_own_bounds(const ExpertLinearOp& op, Operands t) {
  t.routes.bounds = t.routes.bounds.row_range(op.first_expert, op.experts + 1);
  return t;
}

// Expert e's part of a stack that is not quantized, and of lora_b.
inline Tensor expert_rows(const Tensor& stack, int64_t experts, int64_t e) {
  return stack.row_range(e * (stack.rows / experts), stack.rows / experts);
}
inline Tensor interleaved_expert_rows(const Tensor& stack, int64_t experts, int64_t e) {
  return {stack.address(e, 0), stack.rows / experts, stack.cols, stack.stride * experts, stack.dtype};
}

}  // namespace lathe
