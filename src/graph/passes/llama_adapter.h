#pragma once

#include "graph/graph.h"

// LLaMA-Adapter. Like the passes of adapt.h, it runs before a store is made, and after quantize().
namespace lathe {

struct PromptPlan {
  int64_t length = 10;
  int64_t first_layer = 2;
  bool rescales = false;  // version 2: every linear layer gets a scale and a bias, and the norms are adapted
  bool trained = true;
};

// The layers that can take a prompt.
int64_t attention_layers(const Graph& graph);

// Adds parameters under the names that adapters/adapter_files.h lists. If they are not trained, the norms'
// are new ones with the names of the old, so that several adapters can share a base.
void add_llama_adapter(Graph& graph, const PromptPlan& plan);

}  // namespace lathe
