#pragma once

#include <string>

#include "graph/graph.h"

// Trains a few rows of an embedding or a head, with no gradient or optimizer state for the others.
//
// The frozen table [vocabulary, width] has zeros in those rows, and gains a column for each of them, which is
// one in that row and zero elsewhere. With the trained rows R [count, width]:
//   embedding(id) = table[id] * [I; R]         logits(x) = (x * [I; R]^T) * table^T
// So the table stays one frozen matrix, which may be quantized or tied, and the fused loss is unchanged.
namespace lathe {

// The names of the tensors that the caller supplies. `extra` is `count`, rounded up.
struct TokenRowNames {
  std::string rows;      // [count, width], trained
  std::string table;     // [vocabulary, width + extra]
  std::string own_part;  // [width + extra, width]: the identity above zeros
  std::string new_part;  // [width + extra, extra]: zeros above the identity
};

// Gives `extra`.
int64_t train_token_rows(Graph& graph, int32_t table, int64_t count, const TokenRowNames& names);

}  // namespace lathe
