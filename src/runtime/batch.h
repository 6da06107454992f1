#pragma once

#include <cstdint>
#include <optional>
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
  // Outside decoding, the shared prompt that it continues, or -1. See AttentionOp.
  std::vector<int32_t> prompts;
  // In the cache, its page i is pages[page_offsets[s] + i], or in a sliding layer pages[window_offsets[s] +
  // i].
  std::vector<int32_t> page_offsets{0};
  std::vector<int32_t> pages;
  std::vector<int32_t> window_offsets;
  std::vector<int32_t> state_slots;
  // The rows that need logits, rising, and for losses the token that follows each.
  std::vector<int32_t> scored_rows;
  std::vector<int32_t> targets;
  std::vector<float> weights;          // of those losses, in the gradient; empty for all 1
  float loss_scale = 1;                // 1 over the trained tokens of the whole step
  std::optional<float> balance_scale;  // takes the place of loss_scale * weights in the experts' balance loss

  // Where an example's scored rows are. pack_groups() lists them.
  struct Member {
    int64_t index = 0, first_scored = 0, scored = 0;
  };
  std::vector<Member> examples;

  // `key` tells this example's dropout masks from those of every other sample and step.
  void add(const Example& example, uint64_t key);
  // Its two halves. The first adds the example's positions [begin, end) to the open sequence.
  void add_rows(const Example& example, int64_t begin, int64_t end, uint64_t key);
  void end_sequence(int32_t prompt = -1);
};

}  // namespace lathe
