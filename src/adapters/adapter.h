#pragma once

#include <string>
#include <vector>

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

struct ModelChoice {
  std::string model;              // may be empty if the adapter names its base
  std::string adapter;            // may be empty
  bool any_base = false;          // accept an adapter that was trained on other weights
  std::optional<DType> quantize;  // int8 or int4
  std::string prompt_style;       // default: the adapter's, or else the model's own
};

// The model, with its adapter frozen in place.
Model load_with_adapter(const ModelChoice& choice);

// A model and several adapters over one list of parameters, so that one store holds the base weights once.
struct AdaptedModel {
  Model base;
  std::vector<Graph> adapted;     // by adapter
  std::vector<TextFormat> texts;  // the same: each may have a prompt style
};

// Ignores `choice.adapter`. If the model is not named, it is the first adapter's base.
AdaptedModel load_with_adapters(const ModelChoice& choice, const std::vector<std::string>& adapters);

}  // namespace lathe
