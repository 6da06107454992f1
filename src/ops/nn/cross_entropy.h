#pragma once

#include <string_view>

#include "ops/operands.h"

namespace lathe {

// The head fused with the loss.
// losses[i] = -log softmax(x[i] * weight^T)[targets[i]] in f32, a chunk of rows at a time. With dx, it also
// gives the gradients of sum(scale[i] * losses[i]); `scale` is in f32, and d_weight is optional even then.
// backward_weight is the same weight in the form that dx needs. With logit_scale and logit_bias, the logits
// go through a RescaleOp first; their gradients are present if dx is.
struct LinearCrossEntropyOp {
  DType compute_dtype = DType::f32;
  float logit_cap = 0;    // if set, the logits end in a SoftCapOp
  float temperature = 1;  // divides the logits, after the cap

  static constexpr std::string_view kName = "linear_cross_entropy";
  template <class T>
  struct Operands {
    Read<T> x;
    Weight<T> weight;
    BackwardWeight<T> backward_weight;
    Read<T> targets, scale;
    Written<T> losses, dx;
    WeightGradient<T> d_weight;
    Read<T> logit_scale, logit_bias;
    Updated<T> d_logit_scale, d_logit_bias;
  };
};

}  // namespace lathe
