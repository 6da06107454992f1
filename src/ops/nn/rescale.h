#pragma once

#include <string_view>

#include "ops/operands.h"

namespace lathe {

// y = scale * (x + bias), with one f32 of each for every column. x and y may both be f32 in every precision.
struct RescaleOp {
  static constexpr std::string_view kName = "rescale";
  static constexpr bool kIsCheap = true;
  template <class T>
  struct Operands {
    Reuse<T> x;
    Read<T> scale, bias;
    Written<T> y;
  };
};

struct RescaleBackwardOp {
  static constexpr std::string_view kName = "rescale_backward";
  template <class T>
  struct Operands {
    Read<T> x, scale, bias;
    Reuse<T> dy;
    Written<T> dx;
    Updated<T> d_scale, d_bias;
  };
};

}  // namespace lathe
