#pragma once

#include <vector>

#include "models/model.h"

// A whole model in one safetensors file. Its metadata holds the instructions and the settings, and its
// tensors the weights and the tokenizer's files.
namespace lathe {

// By its first bytes, so also one that is cut short.
bool is_program_file(const Path& path);

// `model` has no adapter, and `weights` are its tensors.
void write_program_file(const Model& model, std::vector<TensorToWrite> weights, const Path& path);

Model read_program_file(const Path& path);

}  // namespace lathe
