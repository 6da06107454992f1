#pragma once

#include "graph/graph.h"

namespace lathe {

// Has the frozen matrices held as `type`, int8 or int4. It runs before a store is made.
void quantize(Graph& graph, DType type);

}  // namespace lathe
