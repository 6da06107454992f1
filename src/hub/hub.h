#pragma once

#include <string>

#include "core/os/files.h"

namespace lathe {

// Each kind includes those before it.
enum class ModelFiles { config, tokenizer, weights };

// The folder that holds a model or an adapter. `name` is a local path, which is returned as it is, or a hub
// name ("owner/model", optionally "@revision"), whose files are fetched into the standard cache if missing.
Path resolve_model(const std::string& name, ModelFiles needed);

}  // namespace lathe
