#pragma once

#include <string>

#include "graph/graph.h"

namespace lathe {

// Tensor parallelism: the graph that one rank runs, with its part of each parameter that is split. The rank
// keeps some heads, MLP columns, experts and tokens of the vocabulary. Parameters keep their indices. It runs
// after the adapters and quantization, and before the parameter store is made. Throws InputError if the model
// cannot be split.
Graph split_tensors(Graph whole, TensorRank rank);

// Why the model cannot be split among so many ranks, as a clause, or nothing if it can.
std::string why_not_split(const Graph& whole, int64_t ranks);

}  // namespace lathe
