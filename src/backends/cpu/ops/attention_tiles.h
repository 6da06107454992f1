#pragma once

#include <algorithm>
#include <vector>

#include "backends/cpu/context.h"
#include "backends/cpu/matmul/matmul.h"
#include "ops/nn/attention.h"
#include "ops/nn/heads.h"

// Flash attention works on tiles: a span of queries against kTileKeys keys, kQueryBlockRows queries at a
// time. For GQA, the query heads that share a KV head are stacked as rows (token-major), so they share each
// tile too.
namespace lathe::cpu {

constexpr int64_t kTileKeys = kPageTokens;
// Short enough to skip most of what the causal mask hides.
constexpr int64_t kQueryBlockRows = 24;

// About 192 rows: enough to pay for transposing a tile of keys.
inline int64_t span_tokens(const Heads& heads) { return std::max<int64_t>(192 / heads.group(), 1); }

// The rows that hold the first positions of a sequence that continues a shared prompt.
struct SharedPrompt {
  int64_t row = 0, length = 0;
};

inline SharedPrompt prompt_of(const Tensor& offsets, const Tensor& prompts, int64_t sequence) {
  const int64_t prompt = prompts ? index_at(prompts, sequence) : -1;
  if (prompt < 0) return {};
  return {index_at(offsets, prompt), index_at(offsets, prompt + 1) - index_at(offsets, prompt)};
}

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
  // How many keys from this one on lie in consecutive rows, up to a tile.
  int64_t adjacent_keys(int64_t key) const {
    return std::min(kTileKeys, (key < prompt.length ? prompt.length : end_key()) - key);
  }
};

// Stacked rows [first, first + rows) against the `keys` keys from `first_key` that any of them sees.
struct QueryBlock {
  int64_t first, rows, first_key, keys;
};

template <class Function>
void each_query_block(const AttentionOp& op, const Span& span, int64_t first_key, int64_t tile_keys,
                      Function f) {
  for (int64_t first = 0; first < span.rows(); first += kQueryBlockRows) {
    const int64_t rows = std::min(kQueryBlockRows, span.rows() - first);
    const int64_t keys = std::min(tile_keys, span.position_of(first + rows - 1) + 1 - first_key);
    if (keys > 0 && op.first_key(span.position_of(first)) < first_key + keys)
      f(QueryBlock{first, rows, first_key, keys});
  }
}

inline ScoreRow visible_scores(const AttentionOp& op, int64_t position, const QueryBlock& block,
                               const Tensor& scores, int64_t row) {
  return {scores.row(row), std::max<int64_t>(op.first_key(position) - block.first_key, 0),
          std::min(position + 1 - block.first_key, block.keys), scores.cols};
}

// Copies a span's heads out of `from`, a matrix [tokens, query heads * width], as stacked rows.
inline void stack_heads(const VectorKernels& simd, const Span& span, const Tensor& from, float scale,
                        const Tensor& to) {
  // These reads are too short for the hardware to prefetch.
  constexpr int64_t kTokensAhead = 4;
  const int64_t count = span.group * to.cols;
  for (int64_t token = 0; token < span.tokens; ++token) {
    const float* heads = from.row(span.row + token) + span.head_of(0) * to.cols;
    for (int64_t j = 0; j < count && token + kTokensAhead < span.tokens; j += 16)
      __builtin_prefetch(heads + kTokensAhead * from.stride + j);
    simd.scale(heads, scale, count, to.row(token * span.group));
  }
}

// Hands out consecutive matrices from a thread's scratch.
class BumpAllocator {
 public:
  BumpAllocator(Context& c, int thread, int64_t floats) : next_(c.scratch(thread, floats + kSlack)) {}

  Tensor take(int64_t rows, int64_t cols) {
    const Tensor matrix = Tensor::dense(next_, rows, cols);
    next_ += round_up(rows * cols, 16);
    return matrix;
  }

 private:
  static constexpr int64_t kSlack = 16 * 16;  // aligns up to 16 matrices
  float* next_;
};

}  // namespace lathe::cpu
