#pragma once

#include <string_view>

#include "ops/nn/heads.h"
#include "ops/nn/norm.h"
#include "ops/operands.h"

namespace lathe {

// An RMS norm of each query and key head, or of all the queries and all the keys if the weights are that
// wide.
struct HeadNormOp {
  Heads heads;
  float epsilon = 0;
  float weight_offset = 0;    // as in NormOp
  bool norms_values = false;  // each value head too, without a weight; else values pass through

  // The columns of the queries, the keys or the values, and their norm.
  struct Part {
    int64_t first, cols;
    NormOp norm;
  };
  Part queries(const Tensor& weight) const {
    return {0, heads.query_width(), {NormKind::rms, epsilon, weight_offset, weight.cols}};
  }
  Part keys(const Tensor& weight) const {
    return {
        heads.key_column(0), heads.key_value_width(), {NormKind::rms, epsilon, weight_offset, weight.cols}};
  }
  Part values() const {
    return {heads.value_column(0), heads.key_value_width(), {NormKind::rms, epsilon, 1, heads.width}};
  }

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
