#pragma once

#include <string_view>

#include "ops/nn/heads.h"
#include "ops/operands.h"

namespace lathe {

// y = attended + gate[head] * softmax(scale * query * keys^T) * values, where every query sees all the keys
// of a prompt. prefix: [prompt length, total_width], laid out like qkv; its queries are not read, nor are the
// keys and values of qkv. gate: f32 [1, query heads].
struct PrefixAttentionOp {
  Heads heads;
  float scale = 1;

  static constexpr std::string_view kName = "prefix_attention";
  template <class T>
  struct Operands {
    Read<T> qkv, prefix, gate;
    Reuse<T> attended;
    Written<T> y;
  };
};

// d_qkv = d_earlier + the queries' gradient; the two are optional together. The gradient of `attended` is dy.
struct PrefixAttentionBackwardOp {
  PrefixAttentionOp forward;

  static constexpr std::string_view kName = "prefix_attention_backward";
  template <class T>
  struct Operands {
    Read<T> qkv, prefix, gate, dy;
    Reuse<T> d_earlier;
    Written<T> d_qkv, d_prefix;
    Updated<T> d_gate;
  };
};

}  // namespace lathe
