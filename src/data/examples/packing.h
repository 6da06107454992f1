#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "data/example.h"

namespace lathe {

// Sequences laid end to end, with no padding and no mask.
struct Batch {
  // By token.
  std::vector<int32_t> ids;
  std::vector<int32_t> positions;
  std::vector<uint32_t> row_keys;  // what dropout masks are derived from
  // Sequence s is rows [offsets[s], offsets[s + 1]), and has the cache pages [page_offsets[s], page_offsets[s
  // + 1]).
  std::vector<int32_t> offsets{0};
  std::vector<int32_t> page_offsets{0};
  std::vector<int32_t> pages;
  // The rows that need logits, rising, and for losses the token that follows each.
  std::vector<int32_t> scored_rows;
  std::vector<int32_t> targets;
  float loss_scale = 1;  // 1 over the trained tokens of the whole step

  // `key` tells this example's dropout masks from those of every other sample and step.
  void add(const Example& example, uint64_t key);
};

// Every token but the first is trained.
Example fully_trained(std::span<const TokenId> ids);

// Cuts a text into windows of `length` predictions. Neighbours share a token, so each is predicted exactly
// once.
std::vector<std::vector<TokenId>> windows_of(std::span<const TokenId> tokens, int64_t length);

// The rows an example takes: tokens up to the one that predicts its last trained token.
int64_t rows_needed(const Example& example);
int64_t trained_tokens(const Example& example);

// Shares the indices of `lengths` among few groups of similar size, none past either limit.
std::vector<std::vector<int64_t>> pack(std::span<const int64_t> lengths, int64_t max_tokens,
                                       int64_t max_sequences);

}  // namespace lathe
