#pragma once

#include <cstdint>
#include <string_view>

#include "ops/nn/dropout.h"
#include "ops/nn/heads.h"
#include "ops/operands.h"

namespace lathe {

// Causal flash attention inside each sequence; sequence s is rows [offsets[s], offsets[s + 1]).
// logsumexp: f32 [tokens, query heads], the logarithm of each softmax's denominator. row_keys goes with
// dropout, whose column is the key's place in its sequence. `sinks` is optional: f32 [1, query heads], one
// more score in each of a head's softmaxes, which has no value. It is part of logsumexp, so backward needs no
// more.
//
// `prompts` is optional: for each sequence, the one that it continues, or -1. A continuation's queries see
// its prompt's keys and then its own, as if the two were one sequence. The continuations of a prompt follow
// it directly, and a prompt continues nothing.
struct AttentionOp {
  Heads heads;
  float scale = 1;
  int64_t window = 0;  // a query sees this many keys, its own included; 0 for all
  Dropout dropout;
  // If not -1, the keys and values in qkv are a copy of this block's, and the two share a layer of the cache.
  int32_t kv_block = -1;
  // With bf16, a backend whose activations are f32 may round the operands of the matmuls.
  DType compute_dtype = DType::f32;

  constexpr int64_t first_key(int64_t position) const {
    return window > 0 && position >= window ? position - window + 1 : 0;
  }
  // Two matmuls, over the half of the pairs that the causal mask leaves.
  int64_t attention_flops() const { return 2 * heads.query_width(); }
  void disable_dropout() { dropout = {}; }

  static constexpr std::string_view kName = "attention";
  template <class T>
  struct Operands {
    Read<T> qkv, offsets;
    DropoutKeys<T> row_keys;
    Written<T> y, logsumexp;
    Read<T> sinks, prompts;
  };
};

struct AttentionBackwardOp {
  AttentionOp forward;

  int64_t attention_flops() const { return 2 * forward.attention_flops(); }

  static constexpr std::string_view kName = "attention_backward";
  template <class T>
  struct Operands {
    Read<T> qkv, offsets;
    DropoutKeys<T> row_keys;
    Read<T> y, logsumexp, dy;
    Written<T> d_qkv;
    Read<T> prompts;
  };
};

// d_sinks[head] -= the sum over tokens of exp(sink - logsumexp) * (y . dy)
struct SinksBackwardOp {
  static constexpr std::string_view kName = "sinks_backward";
  template <class T>
  struct Operands {
    Read<T> sinks, y, logsumexp, dy;
    Updated<T> d_sinks;
  };
};

constexpr int64_t kPageTokens = 64;

// The most pages that so many consecutive positions lie in.
constexpr int64_t pages_spanned(int64_t positions) { return ceil_div(positions - 1, kPageTokens) + 1; }

// Paged attention: writes the new keys and values into the cache, then attends over it. A sequence's
// positions are consecutive, and position p of sequence s is in page pages[page_offsets[s] + p /
// kPageTokens]. cache: [pages, KV heads * head_elements()]. The order inside a page is the backend's
// own. Pages that lie wholly before the window of a sequence's first new position are not looked up.
struct CachedAttentionOp {
  AttentionOp attention;
  // The cache holds the codes and scales of quant/kv_codec.h, and its dtype is i32.
  bool is_int8 = false;

  // The keys and values of one head in a page.
  constexpr int64_t head_elements() const {
    const int64_t width = attention.heads.width;
    return 2 * (is_int8 ? kPageTokens / 4 * width + kPageTokens : kPageTokens * width);
  }
  // The block that it shares the cache with has written the new keys and values already.
  constexpr bool reads_only() const { return attention.kv_block >= 0; }

  static constexpr std::string_view kName = "cached_attention";
  template <class T>
  struct Operands {
    Read<T> qkv, offsets, positions, page_offsets, pages;
    Updated<T> cache;
    Written<T> y;
    Read<T> sinks;
  };
};

}  // namespace lathe
