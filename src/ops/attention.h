#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "ops/dropout.h"

// Attention and rotary positions, under the conventions of ops.h.
namespace lathe {

// Queries, keys and values lie side by side in one row: [query heads | key heads | value heads].
struct Heads {
  int64_t query = 0;
  int64_t key_value = 0;
  int64_t width = 0;

  constexpr int64_t group() const { return query / key_value; }
  constexpr int64_t query_width() const { return query * width; }
  constexpr int64_t key_value_width() const { return key_value * width; }
  constexpr int64_t total_width() const { return query_width() + 2 * key_value_width(); }
  constexpr int64_t key_column(int64_t head) const { return query_width() + head * width; }
  constexpr int64_t value_column(int64_t head) const { return key_column(key_value + head); }
};

// table[i] = scale * [cos(angles) | sin(angles)] in f32, with angles = positions[i] * frequencies in double.
struct RopeTableOp {
  std::vector<double> frequencies;
  float scale = 1;

  static constexpr std::string_view kName = "rope_table", kAccess = "rw";
  template <class T>
  struct Operands {
    T positions, table;
  };
};

// Rotates the pairs (j, j + width / 2) of each query and key head. With `inverse` it is its own backward.
struct RopeOp {
  Heads heads;
  bool inverse = false;

  static constexpr std::string_view kName = "rope", kAccess = "orw";
  template <class T>
  struct Operands {
    T qkv, table, y;
  };
};

// Causal attention inside each sequence; sequence s is rows [offsets[s], offsets[s + 1]).
// logsumexp: f32 [tokens, query heads], the logarithm of each softmax's denominator. row_keys goes with
// dropout, whose column is the key's place in its sequence.
struct AttentionOp {
  Heads heads;
  float scale = 1;
  int64_t window = 0;  // a query sees this many keys, its own included; 0 for all
  Dropout dropout;

  constexpr int64_t first_key(int64_t position) const {
    return window > 0 && position >= window ? position - window + 1 : 0;
  }

  static constexpr std::string_view kName = "attention", kAccess = "rrrww";
  template <class T>
  struct Operands {
    T qkv, offsets, row_keys, y, logsumexp;
  };
};

struct AttentionBackwardOp {
  AttentionOp forward;

  static constexpr std::string_view kName = "attention_backward", kAccess = "rrrrrrw";
  template <class T>
  struct Operands {
    T qkv, offsets, row_keys, y, logsumexp, dy, d_qkv;
  };
};

constexpr int64_t kPageTokens = 64;

// Writes the new keys and values into the cache, then attends over it. A sequence's positions are
// consecutive, and position p of sequence s is in page pages[page_offsets[s] + p / kPageTokens]. cache:
// [pages, 2 * key_value_width * kPageTokens]. The order inside a page is the backend's own.
struct CachedAttentionOp {
  AttentionOp attention;

  static constexpr std::string_view kName = "cached_attention", kAccess = "rrrrruw";
  template <class T>
  struct Operands {
    T qkv, offsets, positions, page_offsets, pages, cache, y;
  };
};

}  // namespace lathe
