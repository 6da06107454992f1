#pragma once

#include "graph/graph.h"
#include "quant/quantization.h"

namespace lathe {

// Has the frozen weights of a model's linear ops, its token embedding and its head held in blocks. Other
// matrices stay as they are, and so do those that are in blocks already and, with a note, those that cannot
// be cut into blocks. It runs before a store is made.
void quantize(Graph& graph, Quantization quantization);

// Has every weight held in its stored floating-point type. Blocks are then unpacked as they are loaded.
void dequantize(Graph& graph);
void dequantize(Parameter& parameter);

}  // namespace lathe
