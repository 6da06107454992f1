#pragma once

#include <string>
#include <vector>

#include "adapters/adapter_extras.h"
#include "adapters/adapter_files.h"
#include "models/model.h"
#include "models/saved_tensors.h"

// Making, saving and loading adapters: LoRA, and LLaMA-Adapter.
namespace lathe {

struct LoraOptions {
  int64_t rank = 8;
  double alpha = 16;
  double dropout = 0;
  std::vector<std::string> targets;  // endings of module names; empty for all in the blocks but routers
};

// Each gives the model a fresh adapter to train: LoRA, or LLaMA-Adapter as lit-llama sizes it.
void add_adapter(Model& model, const LoraOptions& options);
void add_prompts(Model& model, bool version_2);

// Whether `targets` name just the modules that have LoRA.
bool adapts_same_modules(const Graph& graph, const std::vector<std::string>& targets);

// `model` is the one that gained the adapter, and `read` gives its weights. `options` count for LoRA only.
void save_adapter(const Model& model, const LoraOptions& options, const ParameterReader& read,
                  const Path& folder, const AdapterExtras& extras = {});

// Adds a saved adapter's weights to the model. Unless `any_base`, refuses one that was trained on other
// weights. To train it further, pass the result to train_tables().
AdapterExtras attach_adapter(Model& model, AdapterFiles adapter, AdapterUse use, bool any_base);

}  // namespace lathe
