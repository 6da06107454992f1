#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoints/hf/hf.h"

// Opens a model or an adapter, whatever its format.
namespace lathe {

// `name` is a folder, a hub name, a .pth or a program file. With less than ModelFiles::weights, the rest may
// be left empty.
Model load_model(const std::string& name, ModelFiles needed = ModelFiles::weights);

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
