#pragma once

#include "adapters/adapter_files.h"
#include "models/model.h"

// The LoRA, Adapter and Adapter v2 files of lit-llama.
namespace lathe {

// Whether `name` is meant as one. Every other adapter is a folder.
bool is_lit_llama_adapter(const std::string& name);

// The tensors are still as in the file: it does not record the width of the heads, by which the rows of Q and
// K have to be moved.
AdapterFiles read_lit_llama_adapter(const Path& file);

// Converts what read_lit_llama_adapter() gave. Unless it `keeps_style`, the base gets the prompt style that
// lit-llama tunes with. Does nothing for any other adapter.
void fit_lit_llama_adapter(AdapterFiles& adapter, Model& base, bool keeps_style);

}  // namespace lathe
