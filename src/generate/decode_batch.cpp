#include "generate/decode_batch.h"

#include <algorithm>

namespace lathe {

bool reserve_or_evict(KvCache::Sequence& sequence, int64_t count, const Evict& evict) {
  while (!sequence.reserve(count)) {
    if (!evict || !evict()) return false;
  }
  return true;
}

bool DecodeBatch::add(KvCache::Sequence& sequence, std::span<const TokenId> tokens, int64_t first_scored,
                      const Evict& evict) {
  if (is_full()) return false;
  const int64_t begin = sequence.length(), first_row = std::max(begin, first_scored);
  const int64_t end = sequence.next_stop(
      std::min({std::ssize(tokens), begin + left_.tokens, first_row + left_.scored}), std::ssize(tokens));
  const int64_t count = end - begin, scored = std::max<int64_t>(end - first_row, 0);
  if (!reserve_or_evict(sequence, count, evict)) return false;
  extensions_.push_back({&sequence, tokens.subspan(begin, count), scored});
  tokens_ += count;
  left_.tokens -= count;
  left_.scored -= scored;
  --left_.sequences;
  return true;
}

}  // namespace lathe
