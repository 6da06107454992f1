#include "backends/cpu/ops/attention/cache_pages.h"

#include "quant/kv_codec.h"

namespace lathe::cpu {

void* CachePages::address(const Span& span, int64_t tile) const {
  const int64_t page = index_at(t_.pages, index_at(t_.page_offsets, span.sequence) + tile);
  return t_.cache.address(page, span.key_head * op_.head_elements());
}

KeyTile CachePages::floats(const Span& span, int64_t tile) const {
  const int64_t width = op_.attention.heads.width;
  const Tensor keys = Tensor::dense(address(span, tile), width, kTileKeys, t_.cache.dtype);
  return {keys, Tensor::dense(keys.address(width, 0), span.keys_in(tile), width, keys.dtype)};
}

CachePages::Codes CachePages::codes(const Span& span, int64_t tile) const {
  const int64_t size = op_.attention.heads.width * kTileKeys;
  auto* keys = static_cast<int8_t*>(address(span, tile));
  auto* scales = reinterpret_cast<float*>(keys + 2 * size);
  return {keys, keys + size, scales, scales + kTileKeys};
}

void CachePages::write(Context& c, int thread, const Span& span, int64_t tile) const {
  const Heads& heads = op_.attention.heads;
  const int64_t start = tile * kTileKeys, first = std::max(start, span.position),
                count = std::min(start + kTileKeys, span.end_key()) - first, row = span.row_of_key(first);
  if (count <= 0 || op_.reads_only()) return;
  if (!op_.is_int8)
    return fill_tile(c, thread, heads, t_.qkv, row, count, span.key_head, floats(span, tile), first - start);
  const Codes to = codes(span, tile);
  float* key = c.left_scratch(thread, heads.width);
  for (int64_t i = 0, slot = first - start; i < count; ++i, ++slot) {
    const float* qkv = t_.qkv.row(row + i);
    std::copy_n(qkv + heads.key_column(span.key_head), heads.width, key);
    hadamard(key, heads.width);
    to.key_scales[slot] = quantize_head(key, heads.width, to.keys + slot, kTileKeys);
    to.value_scales[slot] = quantize_head(qkv + heads.value_column(span.key_head), heads.width,
                                          to.values + slot * heads.width, 1);
  }
}

KeyTile CachePages::read(Context& c, int thread, const Span& span, int64_t tile) const {
  if (!op_.is_int8) return floats(span, tile);
  const int64_t width = op_.attention.heads.width, keys = span.keys_in(tile);
  const DType type = operand_type(c.simd, op_.attention);
  const Codes from = codes(span, tile);
  float* memory = c.left_scratch(thread, 2 * kTileKeys * width);
  const KeyTile wide{Tensor::dense(memory, width, kTileKeys, type),
                     Tensor::dense(memory + kTileKeys * width, keys, width, type)};
  c.simd.widen_codes({from.keys, width, kTileKeys, nullptr, from.key_scales}, type, wide.keys.data);
  c.simd.widen_codes({from.values, keys, width, from.value_scales, nullptr}, type, wide.values.data);
  return wide;
}

NextTile CachePages::hint(const Span& span, int64_t tile) const {
  if (op_.is_int8) {
    const int8_t* all = codes(span, tile).keys;
    const int64_t half = op_.head_elements() * 2;
    return {{all, 0, half}, {all + half, 0, half}};
  }
  const KeyTile next = floats(span, tile);
  return {prefetch_hint(next.keys), prefetch_hint(next.values)};
}

}  // namespace lathe::cpu
