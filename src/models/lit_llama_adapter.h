#pragma once

#include "graph/graph.h"
#include "models/adapter_files.h"

namespace lathe {

// A LoRA, Adapter or Adapter v2 file of lit-llama. It records neither its base nor the width of its heads, by
// which the rows of Q and K are moved, so the base has to be loaded first.
AdapterFiles read_lit_llama_adapter(const Path& file, const Graph& base);

}  // namespace lathe
