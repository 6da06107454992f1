#pragma once

#include <cstdint>
#include <string_view>

#include "ops/operands.h"

namespace lathe {

constexpr int64_t kMostTaps = 32;

// A causal depthwise convolution inside each sequence; sequence s is rows [offsets[s], offsets[s + 1]).
//   z[t, c] = bias[c] + the sum over k of weight[c * taps + k] * u[t - (taps - 1) + k, c]
// where u is 0 before a sequence's start. With `silu`, z goes through that.
//   Not gated   x = u, and y = z.
//   Gated       x = [b | gate | v], u = b * v, and y = gate * z, as in LFM2.
// weight: f32 [1, channels * taps]. The bias is optional.
//
// positions, slots and state are a state cache, as graph/passes/caches.cpp describes. A row of it holds a
// sequence's last taps - 1 rows of u.
struct CausalConvOp {
  int64_t channels = 0, taps = 0;
  bool silu = false, gated = false;

  int64_t state_width() const { return (taps - 1) * channels; }

  static constexpr std::string_view kName = "causal_conv";
  static constexpr bool kIsCheap = true;
  template <class T>
  struct Operands {
    Read<T> x, offsets, weight, bias, positions, slots;
    Updated<T> state;
    Written<T> y;
  };
};

// d_weight and d_bias are optional.
struct CausalConvBackwardOp {
  CausalConvOp forward;

  static constexpr std::string_view kName = "causal_conv_backward";
  template <class T>
  struct Operands {
    Read<T> x, offsets, weight, bias, dy;
    Written<T> dx;
    Updated<T> d_weight, d_bias;
  };
};

}  // namespace lathe
