#pragma once

#include <cstdint>
#include <string_view>

#include "ops/operands.h"

namespace lathe {

// y = x * factor * scalar. It is its own backward. `scalar` is an optional f32 [1, 1], or [rows, 1] with one
// for each row. It gets no gradient.
struct ScaleOp {
  float factor = 1;

  static constexpr std::string_view kName = "scale";
  template <class T>
  struct Operands {
    Reuse<T> x;
    Read<T> scalar;
    Written<T> y;
  };
};

// Llama 4's attention temperature: multiplies the first `columns` of a row, which are its queries, by
// 1 + beta * ln(1 + floor(position / period)). It is its own backward.
struct QueryScaleOp {
  float beta = 0;
  int64_t period = 1, columns = 0;

  static constexpr std::string_view kName = "query_scale";
  template <class T>
  struct Operands {
    Reuse<T> qkv;
    Read<T> positions;
    Written<T> y;
  };
};

// y = cap * tanh(x / cap), both in f32. It caps the logits in decoding; LinearCrossEntropyOp has its own.
struct SoftCapOp {
  float cap = 1;

  static constexpr std::string_view kName = "soft_cap";
  template <class T>
  struct Operands {
    Reuse<T> x;
    Written<T> y;
  };
};

}  // namespace lathe
