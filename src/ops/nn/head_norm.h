#pragma once

#include <string_view>

#include "ops/nn/heads.h"
#include "ops/operands.h"

namespace lathe {

// An RMS norm of each query and key head; values pass through.
struct HeadNormOp {
  Heads heads;
  float epsilon = 0;

  static constexpr std::string_view kName = "head_norm";
  template <class T>
  struct Operands {
    Reuse<T> qkv;
    Read<T> query_weight, key_weight;
    Written<T> y;
  };
};

// The weights' gradients are optional.
struct HeadNormBackwardOp {
  HeadNormOp forward;

  static constexpr std::string_view kName = "head_norm_backward";
  template <class T>
  struct Operands {
    Read<T> qkv, query_weight, key_weight;
    Reuse<T> dy;
    Written<T> d_qkv;
    Updated<T> d_query_weight, d_key_weight;
  };
};

}  // namespace lathe
