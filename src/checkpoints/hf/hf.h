#pragma once

#include <string>

#include "hub/hub.h"
#include "models/model.h"
#include "models/saved_tensors.h"

// Model folders in the layout of transformers, on disk or on the hub.
namespace lathe {

Model load_hf_model(const std::string& name, ModelFiles needed);
// Completes a load that stopped short of the weights.
void load_weights(Model& model);

// `name` is "bytes", a file, a folder or a hub name.
TextFormat load_text_format(const std::string& name);

// Writes the trained weights that `read` gives, the configs and the tokenizer.
void save_model(const Model& model, const ParameterReader& read, const Path& folder);

// Writes model.safetensors under the names of the checkpoint that the model came from, with that checkpoint's
// other tensors, such as a vision tower.
void save_weights(const Model& model, std::vector<TensorToWrite> tensors, const Path& folder);

Json saved_config(const Model& model, DType weights);
Json saved_generation_config(const Model& model);
// The tokenizer's files and the two configs.
void save_beside_weights(const Model& model, DType weights, const Path& folder);

}  // namespace lathe
