#pragma once

#include "graph/graph.h"
#include "quant/quantization.h"

namespace lathe {

// Has the frozen weights of a model's linear ops held as `type`, int8 or int4, and its token embedding and
// head as int8. Other matrices stay as they are, and so, with a note, do those that cannot be cut into
// blocks. It runs before a store is made.
void quantize(Graph& graph, Quantization quantization);

}  // namespace lathe
