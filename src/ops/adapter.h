#pragma once

#include <string_view>

#include "ops/attention.h"

// LLaMA-Adapter's ops, under the conventions of ops.h.
namespace lathe {

// y = attended + gate[head] * softmax(scale * query * keys^T) * values, where every query sees all the keys
// of a prompt. prefix: [prompt length, total_width], laid out like qkv; its queries are not read, nor are the
// keys and values of qkv. gate: f32 [1, query heads].
struct PrefixAttentionOp {
  Heads heads;
  float scale = 1;

  static constexpr std::string_view kName = "prefix_attention", kAccess = "rrrow";
  template <class T>
  struct Operands {
    T qkv, prefix, gate, attended, y;
  };
};

// d_qkv = d_earlier + the queries' gradient; the two are optional together. The gradient of `attended` is dy.
struct PrefixAttentionBackwardOp {
  PrefixAttentionOp forward;

  static constexpr std::string_view kName = "prefix_attention_backward", kAccess = "rrrrowwu";
  template <class T>
  struct Operands {
    T qkv, prefix, gate, dy, d_earlier, d_qkv, d_prefix, d_gate;
  };
};

// y = scale * (x + bias), with one f32 of each for every column. x and y may both be f32 in every precision.
struct RescaleOp {
  static constexpr std::string_view kName = "rescale", kAccess = "orrw";
  template <class T>
  struct Operands {
    T x, scale, bias, y;
  };
};

struct RescaleBackwardOp {
  static constexpr std::string_view kName = "rescale_backward", kAccess = "rrrowuu";
  template <class T>
  struct Operands {
    T x, scale, bias, dy, dx, d_scale, d_bias;
  };
};

}  // namespace lathe
