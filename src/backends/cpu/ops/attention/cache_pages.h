#pragma once

#include "backends/cpu/ops/attention/span_attention.h"

namespace lathe::cpu {

// A layer of the paged KV cache. A page holds one KeyTile for each KV head. In int8, that is the codes of the
// keys [width, kTileKeys] and of the values [kTileKeys, width], and then the scales of both.
class CachePages {
 public:
  CachePages(const CachedAttentionOp& op, const Args<CachedAttentionOp>& t) : op_(op), t_(t) {}

  // Stores those of the span's keys and values that belong to the tile.
  void write(Context& c, int thread, const Span& span, int64_t tile) const;
  // An int8 tile is widened into the thread's left scratch.
  KeyTile read(Context& c, int thread, const Span& span, int64_t tile) const;
  NextTile hint(const Span& span, int64_t tile) const;

 private:
  struct Codes {
    int8_t *keys, *values;
    float *key_scales, *value_scales;
  };

  void* address(const Span& span, int64_t tile) const;
  KeyTile floats(const Span& span, int64_t tile) const;
  Codes codes(const Span& span, int64_t tile) const;

  const CachedAttentionOp& op_;
  const Args<CachedAttentionOp> t_;
};

}  // namespace lathe::cpu
