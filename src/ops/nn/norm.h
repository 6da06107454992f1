#pragma once

#include <cstdint>
#include <string_view>

#include "ops/operands.h"

namespace lathe {

enum class NormKind : uint8_t { rms, layer };

// sum = x + residual; y = normalise(sum) * (weight_offset + weight) + bias. Residual with sum, weight and
// bias are optional.
struct NormOp {
  NormKind kind = NormKind::rms;
  float epsilon = 0;
  float weight_offset = 0;
  int64_t group = 0;  // if set, each run of this many columns is normalised apart, with the same weight

  constexpr int64_t width_in(int64_t cols) const { return group > 0 ? group : cols; }

  static constexpr std::string_view kName = "norm";
  static constexpr bool kIsCheap = true;
  template <class T>
  struct Operands {
    Read<T> x;
    Reuse<T> residual;
    Read<T> weight, bias;
    Written<T> sum, y;
  };
};

// `x` is what was normalised. dx includes d_sum. d_sum, d_weight and d_bias are optional.
struct NormBackwardOp {
  NormOp forward;

  static constexpr std::string_view kName = "norm_backward";
  template <class T>
  struct Operands {
    Read<T> x, weight, dy;
    Reuse<T> d_sum;
    Written<T> dx;
    Updated<T> d_weight, d_bias;
  };
};

}  // namespace lathe
