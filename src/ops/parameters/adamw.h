#pragma once

#include <cstdint>
#include <string_view>

#include "ops/operands.h"

namespace lathe {

// One step of AdamW on flat f32 vectors, clipped by the norm sqrt(square_sum). It zeroes the gradients.
// If the norm is not finite, nothing else changes.
struct AdamWOp {
  float learning_rate = 0;
  float beta1 = 0.9f;
  float beta2 = 0.999f;
  float epsilon = 1e-8f;
  float weight_decay = 0;
  float max_norm = 0;        // 0 for no clipping
  int64_t step = 1;          // counted from 1
  int64_t decayed = 0;       // weight decay applies to this many leading elements
  float gradient_scale = 1;  // undoes loss scaling: gradients and norm are multiplied by it first

  static constexpr std::string_view kName = "adamw";
  template <class T>
  struct Operands {
    Read<T> square_sum;
    Updated<T> weights, gradients, mean, variance;
  };
};

}  // namespace lathe
