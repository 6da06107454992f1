#pragma once

#include "adapters/adapter_files.h"
#include "formats/gguf.h"
#include "models/model.h"

namespace lathe {

// Fills `file` as llama.cpp's --lora takes it, or refuses an adapter that holds more than LoRA on the layers
// of blocks. `model` has `adapter` attached, to run. It and `threads` must last until the file is written.
void add_lora_adapter(GgufFile& file, const Model& model, const AdapterFiles& adapter, ThreadPool& threads);

}  // namespace lathe
