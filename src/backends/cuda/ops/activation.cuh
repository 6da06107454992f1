#pragma once

#include "backends/cuda/common/numbers.cuh"
#include "ops/nn/activation.h"

namespace lathe::cuda {

struct Point {
  float value, slope;
};

__device__ inline Point evaluate(Activation function, float x) {
  if (function == Activation::relu) return x <= 0 ? Point{0, 0} : Point{x, 1};
  if (function == Activation::gelu) {
    constexpr float kInverseRootTwo = 0.70710678f, kInverseRootTwoPi = 0.39894228f;
    const float below = 0.5f + 0.5f * erff(x * kInverseRootTwo);
    return {x * below, below + x * __expf(-0.5f * x * x) * kInverseRootTwoPi};
  }
  // SiLU and the tanh form of GELU are both x * sigmoid(linear * x + cubic * x^3).
  const bool silu = function == Activation::silu;
  const float linear = silu ? 1 : 1.5957691216f, cubic = silu ? 0 : 0.0713548163f;
  // The cap keeps odds * sigmoid, which is 1 - sigmoid without the cancellation, from being inf * 0.
  const float odds = __expf(fminf(-x * (linear + cubic * x * x), 80)), sigmoid = __fdividef(1, 1 + odds);
  return {x * sigmoid, sigmoid * (1 + x * (odds * sigmoid) * (linear + 3 * cubic * x * x))};
}

}  // namespace lathe::cuda
