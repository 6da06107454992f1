#include <cmath>
#include <utility>

#include "backends/cpu/ops/attention_tiles.h"
#include "backends/cpu/ops/kernels.h"

namespace lathe::cpu {
namespace {

// In bf16, the rows of both are interleaved in pairs.
struct KeyTile {
  Tensor keys;    // [width, kTileKeys]
  Tensor values;  // [kTileKeys, width]
};

PrefetchHint prefetch_hint(const Tensor& dense) {
  return {dense.data, 0, dense.size() * size_of(dense.dtype)};
}

int64_t first_tile(const AttentionOp& op, const Span& span) {
  return op.first_key(span.position) / kTileKeys * kTileKeys;
}

// Without `positions`, sequences start at 0, or where their prompts end.
std::vector<Span> spans_of(const Heads& heads, const Tensor& offsets, const Tensor& positions,
                           const Tensor& prompts) {
  std::vector<Span> spans;
  for (int64_t s = 0; s + 1 < offsets.rows; ++s) {
    const int64_t begin = index_at(offsets, s), end = index_at(offsets, s + 1);
    const SharedPrompt prompt = prompt_of(offsets, prompts, s);
    for (int64_t row = begin; row < end; row += span_tokens(heads)) {
      for (int64_t head = 0; head < heads.key_value; ++head) {
        spans.push_back({s, head, row, positions ? index_at(positions, row) : prompt.length + row - begin,
                         std::min(span_tokens(heads), end - row), heads.group(), prompt});
      }
    }
  }
  return spans;
}

// Flash attention for one span: an online softmax over its tiles of keys. tile_at(first key, spare buffer)
// returns a tile of the span's sequence, and the next one to prefetch.
template <class TileAt>
void attend(Context& c, int thread, const AttentionOp& op, const Args<AttentionOp>& t, const Span& span,
            TileAt tile_at) {
  const VectorKernels& simd = c.simd;
  const int64_t width = op.heads.width, rows = span.rows();
  BumpAllocator scratch(c, thread, 2 * rows * (width + 1) + kTileKeys * (kQueryBlockRows + 2 * width));
  const Tensor queries = scratch.take(rows, width), outputs = scratch.take(rows, width);
  const Tensor all_scores = scratch.take(kQueryBlockRows, kTileKeys);
  const KeyTile spare{scratch.take(width, kTileKeys), scratch.take(kTileKeys, width)};
  float *row_max = scratch.take(1, rows).row(0), *sums = scratch.take(1, rows).row(0);
  stack_heads(simd, span, t.qkv, op.scale, queries);
  std::fill_n(outputs.row(0), outputs.size(), 0.0f);
  for (int64_t row = 0; row < rows; ++row)
    row_max[row] = t.sinks ? t.sinks.row(0)[span.head_of(row)] : -INFINITY;
  std::fill_n(sums, rows, t.sinks ? 1.0f : 0.0f);

  for (int64_t key = first_tile(op, span); key < span.end_key(); key += kTileKeys) {
    const std::pair<KeyTile, KeyTile> tiles = tile_at(key, spare);
    const KeyTile& tile = tiles.first;
    KeyTile next = tiles.second;
    each_query_block(op, span, key, kTileKeys, [&](const QueryBlock& block) {
      const Tensor scores =
          all_scores.row_range(0, block.rows).col_range(0, round_up(block.keys, simd.lanes));
      matmul_serial(simd, scores, {queries.row_range(block.first, block.rows)}, tile.keys, false,
                    prefetch_hint(next.keys));
      for (int64_t i = 0, row = block.first; i < block.rows; ++i, ++row) {
        simd.softmax_tile(visible_scores(op, span.position_of(row), block, scores, i), row_max + row,
                          sums + row, outputs.row(row), width);
        if (!op.dropout) continue;
        simd.dropout(scores.row(i), mask_of(op.dropout, t.row_keys, span.row_of(row), span.head_of(row)), key,
                     block.keys, scores.row(i));
      }
      matmul_serial(simd, outputs.row_range(block.first, block.rows), {scores},
                    tile.values.row_range(0, block.keys), true, prefetch_hint(next.values));
      next = {};  // the first block has prefetched it
    });
  }
  for (int64_t row = 0; row < rows; ++row) {
    simd.scale(outputs.row(row), 1 / sums[row], width, t.y.row(span.row_of(row)) + span.head_of(row) * width);
    if (t.logsumexp)
      t.logsumexp.row(span.row_of(row))[span.head_of(row)] = row_max[row] + std::log(sums[row]);
  }
}

// Paged attention: a page of the KV cache holds one KeyTile for each KV head.
KeyTile cached_tile(const Heads& heads, const Args<CachedAttentionOp>& t, const Span& span,
                    int64_t position) {
  const int64_t page = index_at(t.pages, index_at(t.page_offsets, span.sequence) + position / kPageTokens);
  const int64_t size = heads.width * kPageTokens, keys = span.key_head * 2 * size;
  return {Tensor::dense(t.cache.address(page, keys), heads.width, kPageTokens, t.cache.dtype),
          Tensor::dense(t.cache.address(page, keys + size), kPageTokens, heads.width, t.cache.dtype)};
}

// Copies the keys and values of `count` rows of qkv into a tile, from `slot` on.
void fill_tile(const VectorKernels& simd, const Heads& heads, const Tensor& qkv, int64_t row, int64_t count,
               int64_t head, const KeyTile& tile, int64_t slot) {
  simd.transpose(qkv.row(row) + heads.key_column(head), qkv.stride, count, heads.width,
                 tile.keys.row(0) + slot, kTileKeys);
  for (int64_t i = 0; i < count; ++i)
    std::copy_n(qkv.row(row + i) + heads.value_column(head), heads.width, tile.values.row(slot + i));
}

// The same for a tile in bf16. `buffer` holds kTileKeys rows of a head.
void fill_paired_tile(const VectorKernels& simd, const Heads& heads, const Tensor& qkv, int64_t row,
                      int64_t count, int64_t head, const KeyTile& tile, int64_t slot, void* buffer) {
  const int64_t width = heads.width;
  auto *rounded = static_cast<uint16_t*>(buffer), *values = static_cast<uint16_t*>(tile.values.data);
  for (int64_t i = 0; i < count; ++i)
    simd.narrow_to_bf16(qkv.row(row + i) + heads.key_column(head), width, rounded + i * width);
  simd.transpose(rounded, width / 2, count, width / 2, tile.keys.address(0, 2 * slot), kTileKeys);
  for (int64_t i = 0, key = slot; i < count; ++i, ++key) {
    simd.narrow_to_bf16(qkv.row(row + i) + heads.value_column(head), width, rounded);
    uint16_t* to = values + key / 2 * 2 * width + key % 2;
    for (int64_t j = 0; j < width; ++j) to[2 * j] = rounded[j];
  }
}

}  // namespace

void run(const AttentionOp& op, const Args<AttentionOp>& t, Context& c) {
  std::vector<Span> spans = spans_of(op.heads, t.offsets, {}, t.prompts);
  // Longest first, so that threads finish together.
  std::sort(spans.begin(), spans.end(),
            [](const Span& a, const Span& b) { return a.tokens * a.end_key() > b.tokens * b.end_key(); });
  c.for_each(std::ssize(spans), [&](int64_t task, int thread) {
    const Span& span = spans[task];
    attend(c, thread, op, t, span, [&](int64_t key, const KeyTile& spare) {
      // A tile may start in a shared prompt and end in the span's own sequence.
      const int64_t keys = std::min(kTileKeys, span.end_key() - key), first_part = span.adjacent_keys(key);
      fill_tile(c.simd, op.heads, t.qkv, span.row_of_key(key), first_part, span.key_head, spare, 0);
      if (first_part < keys) {
        fill_tile(c.simd, op.heads, t.qkv, span.row_of_key(key + first_part), keys - first_part,
                  span.key_head, spare, first_part);
      }
      return std::pair{spare, KeyTile{}};
    });
  });
}

void run(const CachedAttentionOp& op, const Args<CachedAttentionOp>& t, Context& c) {
  const Heads& heads = op.attention.heads;
  const std::vector<Span> spans = spans_of(heads, t.offsets, t.positions, {});
  // Writes what the span adds to the tile that starts at `key`.
  const auto write = [&](int thread, const Span& span, int64_t key) {
    const int64_t first = std::max(key, span.position), end = std::min(key + kTileKeys, span.end_key());
    if (first >= end || op.reads_only()) return;
    const int64_t row = span.row + first - span.position;
    const KeyTile tile = cached_tile(heads, t, span, key);
    t.cache.dtype == DType::f32
        ? fill_tile(c.simd, heads, t.qkv, row, end - first, span.key_head, tile, first - key)
        : fill_paired_tile(c.simd, heads, t.qkv, row, end - first, span.key_head, tile, first - key,
                           c.left_scratch(thread, kTileKeys * heads.width));
  };
  // Decoding is memory-bound, so each tile is prefetched during the one before it, even across spans.
  const auto tile_after = [&](int64_t task, int64_t key) {
    key += kTileKeys;
    if (key >= spans[task].end_key()) {
      if (++task == std::ssize(spans)) return KeyTile{};
      key = first_tile(op.attention, spans[task]);
    }
    const KeyTile tile = cached_tile(heads, t, spans[task], key);
    return KeyTile{tile.keys, tile.values.row_range(0, std::min(kTileKeys, spans[task].end_key() - key))};
  };
  // A span reads what earlier spans of its sequence write. Where there are none, one loop does both.
  const bool independent = op.reads_only() || std::all_of(spans.begin(), spans.end(), [&](const Span& span) {
                             return span.row == index_at(t.offsets, span.sequence);
                           });
  c.for_ranges(independent ? 0 : std::ssize(spans), 1, [&](int64_t task, int64_t, int thread) {
    const Span& span = spans[task];
    for (int64_t key = span.position / kTileKeys * kTileKeys; key < span.end_key(); key += kTileKeys)
      write(thread, span, key);
  });
  c.for_ranges(std::ssize(spans), 1, [&](int64_t task, int64_t, int thread) {
    const Span& span = spans[task];
    attend(c, thread, op.attention, {.qkv = t.qkv, .y = t.y, .sinks = t.sinks}, span,
           [&](int64_t key, const KeyTile&) {
             if (independent) write(thread, span, key);
             return std::pair{cached_tile(heads, t, span, key), tile_after(task, key)};
           });
  });
}

}  // namespace lathe::cpu
