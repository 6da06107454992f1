#pragma once

#include <cstdint>
#include <vector>

#include "data/examples/example.h"

namespace lathe {

// Sequences laid end to end, with no padding and no mask.
struct Batch {
  // By token.
  std::vector<int32_t> ids;
  std::vector<int32_t> positions;
  std::vector<uint32_t> row_keys;  // what dropout masks are derived from
  // Sequence s is rows [offsets[s], offsets[s + 1]).
  std::vector<int32_t> offsets{0};
  // In the cache, its page i is pages[page_offsets[s] + i], or in a sliding layer pages[window_offsets[s] +
  // i].
  std::vector<int32_t> page_offsets{0};
  std::vector<int32_t> pages;
  std::vector<int32_t> window_offsets;
  std::vector<int32_t> state_slots;
  // The rows that need logits, rising, and for losses the token that follows each.
  std::vector<int32_t> scored_rows;
  std::vector<int32_t> targets;
  std::vector<float> weights;  // of those losses, in the gradient; empty for all 1
  float loss_scale = 1;        // 1 over the trained tokens of the whole step

  // `key` tells this example's dropout masks from those of every other sample and step.
  void add(const Example& example, uint64_t key);
};

}  // namespace lathe
