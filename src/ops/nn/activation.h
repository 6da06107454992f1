#pragma once

#include <cstdint>
#include <string_view>

#include "ops/operands.h"

namespace lathe {

enum class Activation : uint8_t { silu, gelu_tanh, gelu, relu };

// y = f(x), or if gated y = f(gate) * up with x = [gate | up].
struct ActivationOp {
  Activation function = Activation::silu;
  bool gated = false;

  static constexpr std::string_view kName = "activation";
  static constexpr bool kIsCheap = true;
  template <class T>
  struct Operands {
    Read<T> x;
    Written<T> y;
  };
};

struct ActivationBackwardOp {
  ActivationOp forward;

  static constexpr std::string_view kName = "activation_backward";
  template <class T>
  struct Operands {
    Reuse<T> x;
    Read<T> dy;
    Written<T> dx;
  };
};

}  // namespace lathe
