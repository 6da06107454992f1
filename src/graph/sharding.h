#pragma once

#include <algorithm>

#include "core/tensor.h"
#include "graph/parameter.h"
#include "quant/fp8.h"

namespace lathe {

// What the ranks split among them, by ZeRO stage:
//   0  nothing      1  master weights and moments      2  gradients too      3  every copy of a weight too
// Each matrix is cut into one shard for each rank. Norm weights and biases are small, so every rank keeps
// them. It keeps weights in block formats too.
struct Sharding {
  static constexpr int64_t kMultiple = 64;  // of elements, which keeps every shard aligned

  int64_t ranks = 1;
  int64_t stage = 0;

  bool splits(const Parameter& parameter) const {
    return ranks > 1 && parameter.role != Parameter::Role::vector && !parameter.in_blocks() &&
           parameter.placement != Placement::elsewhere && stage >= (parameter.trained ? 1 : 3);
  }
  // These exist in full only around the instructions that use them.
  bool shards_gradient(const Parameter& parameter) const { return splits(parameter) && stage >= 2; }
  bool shards_weight(const Parameter& parameter) const { return splits(parameter) && stage >= 3; }

  // Elements of one shard. The last ones are padded with zeros.
  int64_t shard_size(const Parameter& parameter) const {
    return round_up(ceil_div(parameter.size(), ranks), kMultiple);
  }
  // Elements of all shards, and of what one rank keeps.
  int64_t whole(const Parameter& parameter) const { return ranks * shard_size(parameter); }
  int64_t kept(const Parameter& parameter) const {
    return splits(parameter) ? shard_size(parameter) : round_up(parameter.size(), kMultiple);
  }
};

// The type in which a parameter is sent, to be made into copies of `types`. If they all round it alike, the
// sender can do that and send half as much. FP8 casts start from bf16.
inline DType communication_dtype(const Parameter& parameter, const std::vector<DType>& types) {
  for (const DType narrow : {DType::bf16, DType::f16}) {
    if (std::all_of(types.begin(), types.end(), [&](DType type) { return outside_fp8(type) == narrow; }))
      return narrow;
  }
  return parameter.source_type();
}

}  // namespace lathe
