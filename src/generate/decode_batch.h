#pragma once

#include <functional>
#include <span>
#include <vector>

#include "generate/decoder.h"

// Batching for callers that decide the order of their sequences themselves, and which one to evict.
namespace lathe {

// Frees the pages of one sequence. Returns false if it is no use trying again.
using Evict = std::function<bool()>;

// Reserves room for `count` more tokens, calling `evict` while there are too few pages. `evict` may be empty.
// It may also destroy `sequence`, if it then returns false.
bool reserve_or_evict(KvCache::Sequence& sequence, int64_t count, const Evict& evict);

// The extensions for one call of Decoder::extend(), within its budget of tokens, sequences and rows of
// logits.
class DecodeBatch {
 public:
  explicit DecodeBatch(const RowCounts& capacity) : left_(capacity) {}

  // Extends `sequence` towards `tokens`, of which it holds a prefix, as far as the budget allows: a long
  // prompt is prefilled in chunks. A chunk also ends where a state is worth a snapshot. Tokens from index
  // `first_scored` on get logits. Returns false, and adds nothing, if the budget is spent or there are too
  // few pages.
  bool add(KvCache::Sequence& sequence, std::span<const TokenId> tokens, int64_t first_scored,
           const Evict& evict = {});

  bool is_full() const { return left_.tokens == 0 || left_.sequences == 0 || left_.scored == 0; }
  const std::vector<Extension>& extensions() const { return extensions_; }
  int64_t tokens() const { return tokens_; }

 private:
  RowCounts left_;
  std::vector<Extension> extensions_;
  int64_t tokens_ = 0;
};

}  // namespace lathe
