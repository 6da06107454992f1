#pragma once

#include <cstdint>
#include <string_view>

#include "ops/attention.h"

// Norms of rows and of heads, under the conventions of ops.h.
namespace lathe {

enum class NormKind : uint8_t { rms, layer };

// sum = x + residual; y = normalise(sum) * gain + bias. Residual with sum, and bias, are optional.
struct NormOp {
  NormKind kind = NormKind::rms;
  float epsilon = 0;

  static constexpr std::string_view kName = "norm", kAccess = "rorrww";
  template <class T>
  struct Operands {
    T x, residual, weight, bias, sum, y;
  };
};

// `x` is what was normalised. dx includes d_sum. d_sum, d_weight and d_bias are optional.
struct NormBackwardOp {
  NormOp forward;

  static constexpr std::string_view kName = "norm_backward", kAccess = "rrrowuu";
  template <class T>
  struct Operands {
    T x, weight, dy, d_sum, dx, d_weight, d_bias;
  };
};

// An RMS norm of each query and key head; values pass through.
struct HeadNormOp {
  Heads heads;
  float epsilon = 0;

  static constexpr std::string_view kName = "head_norm", kAccess = "orrw";
  template <class T>
  struct Operands {
    T qkv, query_weight, key_weight, y;
  };
};

// The gains' gradients are optional.
struct HeadNormBackwardOp {
  HeadNormOp forward;

  static constexpr std::string_view kName = "head_norm_backward", kAccess = "rrrowuu";
  template <class T>
  struct Operands {
    T qkv, query_weight, key_weight, dy, d_qkv, d_query_weight, d_key_weight;
  };
};

}  // namespace lathe
