#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "graph/graph.h"

// Passes that decide what is trained. They change the list of parameters, so they run before a store is made.
namespace lathe {

struct LoraPlan {
  int64_t rank = 8;
  float dropout = 0;  // not in experts, as in PEFT
  // The scale of a module such as "model.layers.0.self_attn.q_proj", or nothing to leave it alone.
  std::function<std::optional<float>(const std::string& module)> scale_of;
  bool trained = true;
  // Optional, in place of `rank`. In a fused matrix, zeros fill the lower ranks up to the highest.
  std::function<int64_t(const std::string& module)> rank_of;
};

// Of a tensor such as "model.norm.weight".
std::string module_of(const Piece& piece);

// What LoRA's plans call a weight: its module, or the whole name of a stack of experts.
std::string lora_module_of(const Piece& piece);

// The names of the linear modules and the stacks of experts inside blocks, in running order, and those of
// them that have LoRA.
std::vector<std::string> adaptable_modules(const Graph& graph);
std::vector<std::string> adapted_modules(const Graph& graph);

// What the names of a module's two tensors start with in PEFT's files.
std::string lora_stem(const LoraPlan& plan, const std::string& module);

// Adds low-rank parameters, named as PEFT names them.
void add_lora(Graph& graph, const LoraPlan& plan);

// For LoRA that is there already.
void set_lora_dropout(Graph& graph, float rate);

void train_everything(Graph& graph);

}  // namespace lathe
