#pragma once

#include "adapters/peft_config.h"
#include "graph/graph.h"

// Which layers LoRA adapts. In PEFT, a linear layer is a module of "target_modules", but a stack of experts
// and a router are bare parameters of "target_parameters".
namespace lathe {

// The last parts of the names of what LoRA adapts by default: all but the routers.
std::vector<std::string> default_targets(const Graph& graph);

// The modules that --lora-targets names. Refuses a name that matches none.
std::vector<std::string> targeted_modules(const Graph& graph, const std::vector<std::string>& targets);

// For a model with experts, sets both of PEFT's keys to what the graph has adapted.
void describe_expert_targets(const Graph& graph, Json& settings);

// Gives `lora` the "target_parameters" of the adapter, which must be experts and routers of the graph.
LoraConfig with_target_parameters(const LoraConfig& lora, const AdapterFiles& adapter, const Graph& graph);

}  // namespace lathe
