#pragma once

#include "graph/program.h"

namespace lathe {

// The last step of choose_precision() for FP8. It takes a graph in bf16, puts the blocks' linear layers in
// FP8, and casts what they read where it is made.
void multiply_in_fp8(Graph& graph, const CompileOptions& options);

}  // namespace lathe
