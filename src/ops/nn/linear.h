#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "ops/nn/dropout.h"
#include "ops/operands.h"

namespace lathe {

// Columns [column, column + width) of a linear op's output, adapted by LoRA.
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

  void disable_dropout() { lora.dropout = {}; }

  static constexpr std::string_view kName = "linear";
  template <class T>
  struct Operands {
    Read<T> x;
    Weight<T> weight;
    Read<T> bias;
    LowRankWeight<T> lora_a, lora_b;
    DropoutKeys<T> row_keys;
    Written<T> y, low;
  };
};

// Each gradient is optional; the two of LoRA come together. `weight` is present only with dx, and `x` only
// with d_weight or LoRA's gradients.
struct LinearBackwardOp {
  LinearOp forward;

  static constexpr std::string_view kName = "linear_backward";
  template <class T>
  struct Operands {
    Read<T> x;
    BackwardWeight<T> weight;
    LowRankWeight<T> lora_a, lora_b;
    DropoutKeys<T> row_keys;
    Read<T> low, dy;
    Written<T> dx;
    WeightGradient<T> d_weight;
    Updated<T> d_bias;
    WeightGradient<T> d_lora_a, d_lora_b;
  };
};

}  // namespace lathe
