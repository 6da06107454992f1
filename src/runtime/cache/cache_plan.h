#pragma once

#include "graph/program.h"

namespace lathe {

// What a cache has room for.
struct CacheCapacity {
  int64_t pages = 0;      // of all sequences together
  int64_t sequences = 1;  // whose windows and states it holds at once
};

// The layers of one kind. They share a numbering of blocks: a page, or a slot for a state.
struct CachePart {
  int64_t layers = 0, blocks = 0, bytes = 0;
};

struct CachePlan {
  CachePart full, window, state;

  CachePlan(const Program& program, const CacheCapacity& capacity);

  CachePart& of(CacheKind kind) {
    return kind == CacheKind::full ? full : kind == CacheKind::window ? window : state;
  }
  int64_t bytes() const { return full.bytes + window.bytes + state.bytes; }
};

// Of one layer, with the padding that aligns the next.
int64_t cache_layer_bytes(const ValueInfo& layer, int64_t blocks);

// The largest capacity on the way from `least` to `most` that takes no more than `bytes`, or else `least`.
CacheCapacity fit_cache(const Program& program, const CacheCapacity& least, const CacheCapacity& most,
                        int64_t bytes);

}  // namespace lathe
