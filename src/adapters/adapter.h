#pragma once

#include <string>
#include <vector>

#include "adapters/adapter_files.h"
#include "models/model.h"

// Making, saving and loading adapters: LoRA, and LLaMA-Adapter.
namespace lathe {

struct LoraOptions {
  int64_t rank = 8;
  double alpha = 16;
  double dropout = 0;
  std::vector<std::string> targets;  // endings of module names; empty for every linear layer in the blocks
};

// Each gives the model a fresh adapter to train: LoRA, or LLaMA-Adapter as lit-llama sizes it.
void add_adapter(Model& model, const LoraOptions& options);
void add_prompts(Model& model, bool version_2);

// Whether the model's adapter, if it has one, can be folded into its weights. LLaMA-Adapter cannot.
bool is_mergeable(const Model& model);

// `model` is the one that gained the adapter, and `store` was made from it. `options` count for LoRA only.
void save_adapter(const Model& model, const LoraOptions& options, const ParameterStore& store,
                  const Path& folder);

// Adds a saved adapter to the model, frozen. Unless `any_base`, refuses one that was trained on other
// weights.
void attach_adapter(Model& model, AdapterFiles& adapter, bool any_base);

}  // namespace lathe
