#pragma once

#include <string_view>

#include "ops/operands.h"

namespace lathe {

// y = x * sigmoid(gate). Each column of `gate` serves x.cols / gate.cols neighbouring columns of x.
struct SigmoidGateOp {
  static constexpr std::string_view kName = "sigmoid_gate";
  static constexpr bool kIsCheap = true;
  template <class T>
  struct Operands {
    Reuse<T> x;
    Read<T> gate;
    Written<T> y;
  };
};

struct SigmoidGateBackwardOp {
  static constexpr std::string_view kName = "sigmoid_gate_backward";
  template <class T>
  struct Operands {
    Read<T> x, gate;
    Reuse<T> dy;
    Written<T> dx, d_gate;
  };
};

}  // namespace lathe
