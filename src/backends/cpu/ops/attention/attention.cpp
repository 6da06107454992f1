#include "backends/cpu/ops/attention/span_attention.h"
#include "backends/cpu/ops/kernels.h"

namespace lathe::cpu {
namespace {

// The workspace holds every tile of keys and values, packed once. A tile takes the room of its own rows.
KeyTile packed_tile(const AttentionOp& op, const Args<AttentionOp>& t, const Context& c, const Span& span,
                    int64_t tile) {
  const int64_t width = op.heads.width, row = span.row_of_key(span.first_key_of(tile));
  const int64_t end = tile < span.prompt_tiles() ? span.prompt.row + span.prompt.length
                                                 : index_at(t.offsets, span.sequence + 1);
  const int64_t keys = std::min(kTileKeys, end - row);
  float* memory = c.workspace + (span.key_head * t.qkv.rows + row) * 2 * width;
  const DType type = operand_type(c.simd, op);
  return {Tensor::dense(memory, width, keys, type), Tensor::dense(memory + keys * width, keys, width, type)};
}

}  // namespace

int64_t workspace(const AttentionOp& op, const Args<AttentionOp>& t, const VectorKernels&) {
  return t.qkv.rows * 2 * op.heads.key_value_width() * 4;
}

void run(const AttentionOp& op, const Args<AttentionOp>& t, Context& c) {
  const Heads& heads = op.heads;
  const std::vector<Span> tiles = spans_of(heads, heads.key_value, kTileKeys, t.offsets, {}, t.prompts);
  c.for_ranges(std::ssize(tiles), 1, [&](int64_t task, int64_t, int thread) {
    const Span& keys = tiles[task];
    fill_tile(c, thread, heads, t.qkv, keys.row, keys.tokens, keys.key_head,
              packed_tile(op, t, c, keys, keys.end_tile() - 1), 0);
  });

  std::vector<Span> spans = spans_of(heads, heads.key_value, span_tokens(heads, t.qkv.rows, c.thread_count()),
                                     t.offsets, {}, t.prompts);
  // Longest first, so that threads finish together.
  std::ranges::sort(spans, std::greater(), [&](const Span& span) {
    return span.tokens * (span.end_key() - op.first_key(span.position));
  });
  c.for_each(std::ssize(spans), [&](int64_t task, int thread) {
    const Span& span = spans[task];
    SpanAttention attention(c, thread, op, t, span);
    for (int64_t tile = span.first_tile(op); tile < span.end_tile(); ++tile) {
      const KeyTile next = tile + 1 < span.end_tile() ? packed_tile(op, t, c, span, tile + 1) : KeyTile{};
      attention.add(tile, packed_tile(op, t, c, span, tile),
                    {prefetch_hint(next.keys), prefetch_hint(next.values)});
    }
    write_attention(c.simd, t, span, attention.finish());
  });
}

}  // namespace lathe::cpu
