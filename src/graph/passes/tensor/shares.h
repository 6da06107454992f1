#pragma once

#include <string_view>

#include "graph/graph.h"
#include "graph/tensor_part.h"
#include "ops/nn/delta_rule.h"
#include "ops/nn/gather_columns.h"
#include "ops/nn/heads.h"

// What each tensor rank gets. These throw InputError, with a clause that says why, if some rank would get
// nothing.
namespace lathe {

// Of `count` things, such as experts, which `what` names. The first ranks get one more if it is uneven.
Stripe own_share(int64_t count, TensorRank rank, std::string_view what);

// Of the columns that `weight` sums over, in whole blocks of its format.
Stripe own_columns(const Parameter& weight, TensorRank rank);

// All ranks but the last get the same number of tokens.
Stripe own_vocabulary(int64_t vocabulary, TensorRank rank);

// A query head goes with its key and value head. With fewer of those than ranks, several ranks hold each.
struct OwnHeads {
  Stripe query, key_value;

  OwnHeads(const Heads& heads, TensorRank rank);
};

// A delta net's value heads go with their key head.
Stripe own_key_heads(const DeltaHeads& heads, TensorRank rank);

// Replaces a whole parameter with its part.
void split_parameter(Parameter& parameter, TensorPart::Axis axis, const Stripes& stripes);

// What a gather reads of `a` or `b` to make these columns of its result.
Stripes columns_read(const GatherColumnsOp& op, bool of_b, const Stripes& result);

// The gather that works on these columns of each.
GatherColumnsOp gather_among(const GatherColumnsOp& op, const Stripes& a, const Stripes& b,
                             const Stripes& result);

}  // namespace lathe
