#pragma once

#include <optional>
#include <string>
#include <vector>

#include "adapters/adapter_extras.h"
#include "chat/options.h"
#include "checkpoints/hf/hf.h"
#include "quant/quantization.h"

// Opens a model or an adapter, whatever its format.
namespace lathe {

// `name` is a folder, a hub name, a .pth or a program file. With less than ModelFiles::weights, the rest may
// be left empty.
Model load_model(const std::string& name, ModelFiles needed = ModelFiles::weights);

struct ModelChoice {
  std::string model;      // may be empty if the adapter names its base
  std::string adapter;    // may be empty
  bool any_base = false;  // accept an adapter that was trained on other weights
  std::optional<Quantization> quantize;
  std::string prompt_style;  // default: the adapter's, or else the model's own
  ChatOptions chat = {};
};

// The model with its adapter, and with the tokenizer and the template that the adapter was trained with.
Model load_with_adapter(const ModelChoice& choice, AdapterUse use = AdapterUse::run,
                        AdapterExtras* extras = nullptr);

// A model and several adapters over one list of parameters, so that one store holds the base weights once.
struct AdaptedModel {
  Model base;
  // By adapter, each with its own graph, text and stop tokens. Only `base` has the tensors, for all of them.
  std::vector<Model> adapted;
};

// Ignores `choice.adapter`. If the model is not named, it is the first adapter's base.
AdaptedModel load_with_adapters(const ModelChoice& choice, const std::vector<std::string>& adapters);

}  // namespace lathe
