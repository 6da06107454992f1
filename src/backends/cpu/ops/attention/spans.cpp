#include "backends/cpu/ops/attention/spans.h"

namespace lathe::cpu {
namespace {

SharedPrompt prompt_of(const Tensor& offsets, const Tensor& prompts, int64_t sequence) {
  const int64_t prompt = prompts ? index_at(prompts, sequence) : -1;
  if (prompt < 0) return {};
  return {index_at(offsets, prompt), index_at(offsets, prompt + 1) - index_at(offsets, prompt)};
}

}  // namespace

std::vector<Span> spans_of(const Heads& heads, int64_t key_heads, int64_t tokens, const Tensor& offsets,
                           const Tensor& positions, const Tensor& prompts) {
  std::vector<Span> spans;
  spans.reserve(offsets.rows * key_heads);
  for (int64_t s = 0; s + 1 < offsets.rows; ++s) {
    const int64_t begin = index_at(offsets, s), end = index_at(offsets, s + 1);
    const SharedPrompt prompt = prompt_of(offsets, prompts, s);
    for (int64_t row = begin; row < end; row += tokens) {
      for (int64_t head = 0; head < key_heads; ++head) {
        spans.push_back({s, head, row, positions ? index_at(positions, row) : prompt.length + row - begin,
                         std::min(tokens, end - row), heads.group(), prompt});
      }
    }
  }
  return spans;
}

int64_t span_tokens(const Heads& heads, int64_t batch_tokens, int threads) {
  // 192 rows pay for reading a tile from memory. Spans shrink until each thread has three.
  constexpr int64_t kMostRows = 192, kLeastRows = 24, kSpansPerThread = 3;
  int64_t rows = kMostRows;
  while (rows > kLeastRows && rows * kSpansPerThread * threads > batch_tokens * heads.query) rows /= 2;
  return std::max<int64_t>(rows / heads.group(), 1);
}

void stack_heads(const VectorKernels& simd, const Span& span, const Tensor& from, float scale,
                 const Tensor& to) {
  // These reads are too short for the hardware to prefetch.
  constexpr int64_t kTokensAhead = 4;
  const int64_t count = span.group * to.cols;
  for (int64_t token = 0; token < span.tokens; ++token) {
    const float* heads = from.row(span.row + token) + span.key_head * count;
    for (int64_t j = 0; j < count && token + kTokensAhead < span.tokens; j += 16)
      __builtin_prefetch(heads + kTokensAhead * from.stride + j);
    simd.scale(heads, scale, count, to.row(token * span.group));
  }
}

void drop_weights(const VectorKernels& simd, const AttentionOp& op, const Tensor& row_keys, const Span& span,
                  const QueryBlock& block, int64_t first_key, const Tensor& x) {
  if (!op.dropout) return;
  for (int64_t i = 0, row = block.first; i < block.rows; ++i, ++row) {
    simd.dropout(x.row(i), mask_of(op.dropout, row_keys, span.row_of(row), span.head_of(row)), first_key,
                 block.keys, x.row(i));
  }
}

}  // namespace lathe::cpu
