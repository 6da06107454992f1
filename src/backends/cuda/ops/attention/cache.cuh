#pragma once

#include "backends/cuda/common/numbers.cuh"
#include "ops/nn/attention.h"
#include "ops/nn/heads.h"
#include "ops/operands.h"

namespace lathe::cuda {

// Binary search: the last i in [0, count) with start(i) <= value. start() must not decrease.
template <class Start>
__device__ int last_at_or_before(int value, int count, Start start) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (start(middle) <= value) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

// A layer of the paged KV cache. A page is [key heads, then value heads][kPageTokens][width], so that the
// keys of one head are contiguous.
template <class T>
struct PagedKvCache {
  View<T> memory;
  View<int32_t> offsets, positions, page_offsets, pages;
  int sequences = 0, width = 0;

  PagedKvCache() = default;
  PagedKvCache(const Heads& heads, const Args<CachedAttentionOp>& t)
      : memory(t.cache),
        offsets(t.offsets),
        positions(t.positions),
        page_offsets(t.page_offsets),
        pages(t.pages),
        sequences(static_cast<int>(t.offsets.rows) - 1),
        width(static_cast<int>(heads.width)) {}

  // Where a position's first key head lies.
  __device__ T* slot(int sequence, int position) const {
    return memory.at(pages[page_offsets[sequence] + position / kPageTokens], position % kPageTokens * width);
  }

  // Null for a row that only pads a CUDA graph's batch, and belongs to no sequence.
  __device__ T* slot_of_row(int row) const {
    if (row >= offsets[sequences]) return nullptr;
    return slot(last_at_or_before(row, sequences, [&](int s) { return offsets[s]; }), positions[row]);
  }

  // Value heads are numbered after the key heads.
  __device__ T* head(T* slot, int index) const { return slot + index * kPageTokens * width; }
};

}  // namespace lathe::cuda
