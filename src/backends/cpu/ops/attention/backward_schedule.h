#pragma once

#include <vector>

#include "backends/cpu/ops/attention/spans.h"

// The backward pass visits each pair of a tile of queries and a tile of keys that they see. A query's
// gradient is summed from its own tile of keys back to the first, and a key's from its own tile of queries on
// to the last. Every schedule keeps to both orders, so the bits do not depend on which one the threads are
// given.
namespace lathe::cpu {

// The tiles of queries [first_query, end_query) against those of keys [first_key, end_key), for one KV head.
struct BackwardTask {
  int64_t head, first_query, end_query, first_key, end_key;
  int64_t pairs = 0;
  bool starts_sums = true;                          // else it adds to what earlier rounds left in d_qkv
  bool queries = true, keys = true, values = true;  // which gradients it computes
};

struct BackwardSchedule {
  // The tasks of a round write to different memory, and the longest come first.
  std::vector<std::vector<BackwardTask>> rounds;
  bool packs_first = false;  // else each task of the first round packs its own keys
};

// Whether any query of one tile sees a key of the other. They belong to one prompt and its continuations.
inline bool sees(const AttentionOp& op, const Span& queries, const Span& keys) {
  return keys.row <= queries.row && (keys.sequence == queries.sequence || keys.prompt.length == 0) &&
         op.first_key(queries.position) < keys.end_key();
}

// `tiles` are the batch's spans of kTileKeys tokens, for one head.
BackwardSchedule schedule_backward(const AttentionOp& op, const std::vector<Span>& tiles, int threads);

}  // namespace lathe::cpu
