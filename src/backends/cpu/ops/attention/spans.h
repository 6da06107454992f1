#pragma once

#include <algorithm>
#include <vector>

#include "backends/cpu/context.h"
#include "ops/nn/attention.h"

// Flash attention takes a span of queries against a tile of keys, a block of rows at a time. For GQA, the
// query heads that share a KV head are stacked as rows (token-major), so they share each tile too.
namespace lathe::cpu {

static_assert(kTileKeys == kPageTokens);

// A block pays for bringing a tile into L1. Where the mask cuts through a tile, smaller blocks skip most of
// what it hides.
constexpr int64_t kBlockRows = 96, kMaskedBlockRows = 24;

// The rows that hold the first positions of a sequence that continues a shared prompt.
struct SharedPrompt {
  int64_t row = 0, length = 0;
};

// Consecutive tokens of one sequence, for one KV head.
struct Span {
  int64_t sequence;
  int64_t key_head;
  int64_t row;       // of its first token in the batch
  int64_t position;  // of that token among the sequence's keys
  int64_t tokens;
  int64_t group;
  SharedPrompt prompt;

  int64_t rows() const { return tokens * group; }
  int64_t row_of(int64_t stacked) const { return row + stacked / group; }
  int64_t head_of(int64_t stacked) const { return key_head * group + stacked % group; }
  int64_t position_of(int64_t stacked) const { return position + stacked / group; }
  int64_t end_key() const { return position + tokens; }
  int64_t row_of_key(int64_t key) const {
    return key < prompt.length ? prompt.row + key : row - position + key;
  }

  // The tiles of a shared prompt come first, and the sequence's own keys start a new one.
  int64_t prompt_tiles() const { return ceil_div(prompt.length, kTileKeys); }
  int64_t tile_of(int64_t key) const {
    return key < prompt.length ? key / kTileKeys : prompt_tiles() + (key - prompt.length) / kTileKeys;
  }
  int64_t first_key_of(int64_t tile) const {
    return tile < prompt_tiles() ? tile * kTileKeys : prompt.length + (tile - prompt_tiles()) * kTileKeys;
  }
  int64_t keys_in(int64_t tile) const {
    return std::min(kTileKeys, (tile < prompt_tiles() ? prompt.length : end_key()) - first_key_of(tile));
  }
  // Its queries see keys in the tiles [first_tile, end_tile).
  int64_t first_tile(const AttentionOp& op) const { return tile_of(op.first_key(position)); }
  int64_t end_tile() const { return tile_of(end_key() - 1) + 1; }
};

// Cuts each sequence into spans of `tokens`, for the first `key_heads` KV heads. Without `positions`,
// sequences start at 0, or where their prompts end.
std::vector<Span> spans_of(const Heads& heads, int64_t key_heads, int64_t tokens, const Tensor& offsets,
                           const Tensor& positions, const Tensor& prompts);

// The length of the forward pass's spans, in a batch of so many tokens. It does not change the results.
int64_t span_tokens(const Heads& heads, int64_t batch_tokens, int threads);

// Copies a span's heads out of `from`, a matrix [tokens, query heads * width], as stacked rows.
void stack_heads(const VectorKernels& simd, const Span& span, const Tensor& from, float scale,
                 const Tensor& to);

// Stacked rows [first, first + rows) against the first `keys` keys of a tile. None of them sees the others.
struct QueryBlock {
  int64_t first, rows, keys;
  const VisibleKeys* visible;  // as in ScoreBlock

  ScoreBlock scores(const VectorKernels& simd, const Tensor& buffer) const {
    return {buffer.row(0), rows, round_up(keys, simd.lanes), visible};
  }
};

// Calls f(block) for the blocks that see any of a tile's keys. Each starts at an even row.
template <class Function>
void each_query_block(const AttentionOp& op, const Span& span, int64_t first_key, int64_t tile_keys,
                      Function f) {
  const int64_t rows = span.rows();
  if (tile_keys == kTileKeys && span.position + 1 >= first_key + kTileKeys &&
      op.first_key(span.end_key() - 1) <= first_key) {
    for (int64_t first = 0; first < rows; first += kBlockRows)
      f(QueryBlock{first, std::min(kBlockRows, rows - first), kTileKeys, nullptr});
    return;
  }
  VisibleKeys visible[kMaskedBlockRows];
  for (int64_t first = 0; first < rows; first += kMaskedBlockRows) {
    const int64_t count = std::min(kMaskedBlockRows, rows - first);
    const int64_t keys = std::min(tile_keys, span.position_of(first + count - 1) + 1 - first_key);
    int64_t position = span.position_of(first), head = first % span.group;
    if (keys <= 0 || op.first_key(position) >= first_key + keys) continue;
    for (int64_t i = 0; i < count; ++i) {
      visible[i] = {static_cast<int32_t>(op.first_key(position) - first_key),
                    static_cast<int32_t>(std::min(position + 1 - first_key, keys))};
      if (++head == span.group) head = 0, ++position;
    }
    f(QueryBlock{first, count, keys, visible});
  }
}

// Applies attention dropout, if there is any, to a block's rows of `x`.
void drop_weights(const VectorKernels& simd, const AttentionOp& op, const Tensor& row_keys, const Span& span,
                  const QueryBlock& block, int64_t first_key, const Tensor& x);

}  // namespace lathe::cpu
