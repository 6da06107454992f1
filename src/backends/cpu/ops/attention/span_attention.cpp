#include "backends/cpu/ops/attention/span_attention.h"

#include <cmath>
#include <numeric>

#include "backends/cpu/ops/bump_allocator.h"
#include "quant/kv_codec.h"

namespace lathe::cpu {
namespace {

void clear_softmax(const VectorKernels& simd, const SoftmaxRows& softmax, int64_t rows) {
  std::fill_n(softmax.shifts, rows, -INFINITY);
  std::fill_n(softmax.sums, rows * simd.lanes, 0.0f);
  std::fill_n(softmax.outputs, rows * softmax.width, 0.0f);
}

}  // namespace

void fill_tile(Context& c, int thread, const Heads& heads, const Tensor& qkv, int64_t row, int64_t count,
               int64_t head, const KeyTile& tile, int64_t slot) {
  const Tensor rows = qkv.row_range(row, count);
  pack_as_columns(c.simd, rows.col_range(heads.key_column(head), heads.width), tile.keys, slot,
                  c.left_scratch(thread, kTileKeys * heads.width));
  pack_as_rows(c.simd, rows.col_range(heads.value_column(head), heads.width), tile.values, slot);
}

int64_t softmax_floats(const VectorKernels& simd, const Span& span, int64_t width) {
  return round_up(span.rows() * (width + simd.lanes + 1), 16);
}

SoftmaxRows softmax_at(const VectorKernels& simd, const Span& span, int64_t width, float* memory) {
  return {memory + span.rows() * (width + simd.lanes), memory + span.rows() * width, memory, width};
}

SpanAttention::SpanAttention(Context& c, int thread, const AttentionOp& op, const Args<AttentionOp>& t,
                             const Span& span, bool rotates, float* memory)
    : simd_(c.simd), op_(op), span_(span), row_keys_(t.row_keys) {
  const int64_t width = op.heads.width, rows = span.rows(), floats = softmax_floats(simd_, span, width);
  BumpAllocator scratch(c, thread, 2 * (rows * width + floats + kBlockRows * kTileKeys));
  const Tensor queries = scratch.take(rows, width);
  stack_heads(simd_, span, t.qkv, rotates ? op.scale / static_cast<float>(hadamard_size(width)) : op.scale,
              queries);
  for (int64_t row = 0; rotates && row < rows; ++row) hadamard(queries.row(row), width);
  queries_ = rounded(simd_, queries, operand_type(simd_, op), scratch.take(rows, width).data);
  scores_ = scratch.take(kBlockRows, kTileKeys);
  rounded_weights_ = scratch.take(kBlockRows, kTileKeys).data;
  total_ = softmax_at(simd_, span, width, memory ? memory : scratch.take(1, floats).row(0));
  part_ = softmax_at(simd_, span, width, scratch.take(1, floats).row(0));
  clear_softmax(simd_, total_, rows);
}

void SpanAttention::add(int64_t tile, const KeyTile& keys, NextTile next) {
  // Merging into an empty softmax only copies, so the first split goes straight to the total.
  if (has_tiles_ && tile % kSplitTiles == 0) {
    has_part_ ? simd_.merge_softmax(part_, span_.rows(), total_) : clear_softmax(simd_, part_, span_.rows());
    has_part_ = true;
  }
  has_tiles_ = true;
  const SoftmaxRows& all = has_part_ ? part_ : total_;
  const int64_t first_key = span_.first_key_of(tile), width = all.width;
  each_query_block(op_, span_, first_key, span_.keys_in(tile), [&](const QueryBlock& block) {
    const ScoreBlock scores = block.scores(simd_, scores_);
    const SoftmaxRows softmax{all.shifts + block.first, all.sums + block.first * simd_.lanes,
                              all.outputs + block.first * width, width};
    const Tensor weights = scores_.row_range(0, block.rows);
    multiply_tile(simd_, weights.col_range(0, std::min(scores.count, keys.keys.cols)),
                  queries_.row_range(block.first, block.rows), keys.keys, {.prefetch = next.keys});
    simd_.softmax_tile(scores, softmax);
    drop_weights(simd_, op_, row_keys_, span_, block, first_key, weights);
    multiply_tile(simd_, Tensor::dense(softmax.outputs, block.rows, width),
                  rounded(simd_, weights, queries_.dtype, rounded_weights_),
                  keys.values.row_range(0, block.keys), {.accumulate = true, .prefetch = next.values});
    next = {};  // the first block has prefetched it
  });
}

const SoftmaxRows& SpanAttention::finish() {
  if (has_part_) simd_.merge_softmax(part_, span_.rows(), total_);
  return total_;
}

void write_attention(const VectorKernels& simd, const Args<AttentionOp>& t, const Span& span,
                     const SoftmaxRows& softmax) {
  const int64_t width = softmax.width, first_head = span.key_head * span.group;
  for (int64_t token = span.row, row = 0; token < span.row + span.tokens; ++token) {
    for (int64_t head = first_head; head < first_head + span.group; ++head, ++row) {
      const float* sums = softmax.sums + row * simd.lanes;
      float sum = std::accumulate(sums, sums + simd.lanes, 0.0f), shift = softmax.shifts[row], kept = 1;
      if (t.sinks) {
        const float sink = t.sinks.row(0)[head], top = std::max(shift, sink);
        kept = std::exp(shift - top);
        sum = sum * kept + std::exp(sink - top);
        shift = top;
      }
      simd.scale(softmax.outputs + row * width, kept / sum, width, t.y.row(token) + head * width);
      if (t.logsumexp) t.logsumexp.row(token)[head] = shift + std::log(sum);
    }
  }
}

}  // namespace lathe::cpu
