#pragma once

#include "graph/graph.h"

namespace lathe {

// The floating-point operations of a program's matmuls. Recomputation is left out, as it is in MFU.
struct Flops {
  double per_token = 0;
  double per_squared_length = 0;  // attention, over one sequence
};

Flops flops_of(const Graph& graph);
Flops flops_of(const Graph& graph, const Node& node);

}  // namespace lathe
