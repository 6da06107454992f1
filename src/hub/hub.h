#pragma once

#include <string>

#include "core/os/files.h"

namespace lathe {

// Each kind includes those before it.
enum class ModelFiles { config, tokenizer, weights };

// The folder that holds a model. `name` is a local path, which is returned as it is, or a hub name
// (owner/model[/subfolder][@revision]), whose files are fetched into the standard cache if missing.
// A caller who fetches in stages names the last one as `eventually`. A cached copy is then replaced by a
// newer commit as a whole, or stays in use.
Path resolve_model(const std::string& name, ModelFiles needed, ModelFiles eventually = ModelFiles::config);

// Likewise for an adapter, with the tokenizer and template that were saved beside it, but no full weights.
Path resolve_adapter(const std::string& name);

// A name that always means `folder`, which `name` has been resolved to.
std::string pin_revision(const std::string& name, const Path& folder);

}  // namespace lathe
