#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "core/dtype.h"
#include "ops/dropout.h"

// Products with weights, under the conventions of ops.h.
namespace lathe {

// Columns [column, column + width) of a linear op's output, adapted by a low-rank product.
struct LoraSlice {
  int64_t column = 0;
  int64_t width = 0;
  int64_t b_column = 0;  // where the slice's part of lora_b starts
  float scale = 1;
};

struct Lora {
  int64_t rank = 0;
  std::vector<LoraSlice> slices;
  Dropout dropout;  // each slice has its own mask
};

// y = x * weight^T + bias, with x and weight [out, in] rounded to `compute_dtype` and sums in f32 or better.
// Then for slice s, with r its `rank` rows or columns:
//   low[:, r] = scale * dropout(x) * lora_a[r]^T       lora_a: [slices * rank, in]
//   y[:, slice] += low[:, r] * lora_b[:, its part]     lora_b: [rank, sum of the slices' widths]
// bias, the LoRA operands and row_keys are optional. y may be f32 in every precision.
struct LinearOp {
  DType compute_dtype = DType::f32;
  Lora lora;

  static constexpr std::string_view kName = "linear", kAccess = "rrrrrrww";
  template <class T>
  struct Operands {
    T x, weight, bias, lora_a, lora_b, row_keys, y, low;
  };
};

// Each gradient is optional; the two of LoRA come together. `weight` is present only with dx, and `x` only
// with d_weight or LoRA's gradients.
struct LinearBackwardOp {
  LinearOp forward;

  static constexpr std::string_view kName = "linear_backward", kAccess = "rrrrrrrwuuuu";
  template <class T>
  struct Operands {
    T x, weight, lora_a, lora_b, row_keys, low, dy, dx, d_weight, d_bias, d_lora_a, d_lora_b;
  };
};

// losses[i] = -log softmax(x[i] * weight^T)[targets[i]] in f32, a chunk of rows at a time. With dx, it also
// gives the gradients of scale * sum(losses); `scale` is one f32, and d_weight is optional even then.
// backward_weight is the same weight in the form that dx needs. With logit_scale and logit_bias, the logits
// go through a RescaleOp first; their gradients are present if dx is.
struct LinearCrossEntropyOp {
  DType compute_dtype = DType::f32;

  static constexpr std::string_view kName = "linear_cross_entropy", kAccess = "rrrrrwwurruu";
  template <class T>
  struct Operands {
    T x, weight, backward_weight, targets, scale, losses, dx, d_weight;
    T logit_scale, logit_bias, d_logit_scale, d_logit_bias;
  };
};

}  // namespace lathe
