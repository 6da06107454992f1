#pragma once

#include <string_view>

#include "ops/operands.h"

namespace lathe {

// gpt-oss's activation. The even columns of x are gates, and the odd ones their ups.
// With g = min(gate, limit) and u = clamp(up, -limit, limit), y = (u + 1) * g * sigmoid(alpha * g).
struct ClampedSwigluOp {
  float alpha = 1, limit = 0;

  static constexpr std::string_view kName = "clamped_swiglu";
  static constexpr bool kIsCheap = true;
  template <class T>
  struct Operands {
    Read<T> x;
    Written<T> y;
  };
};

// A value that is exactly at the limit passes its gradient on, as in PyTorch.
struct ClampedSwigluBackwardOp {
  ClampedSwigluOp forward;

  static constexpr std::string_view kName = "clamped_swiglu_backward";
  template <class T>
  struct Operands {
    Reuse<T> x;
    Read<T> dy;
    Written<T> dx;
  };
};

}  // namespace lathe
