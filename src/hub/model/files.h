#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "core/os/files.h"

namespace lathe {

// The first three are those of ModelFiles.
enum class RepositoryFiles : uint8_t { config, tokenizer, weights, adapter };

// Calls `get`, which says whether a file is now in `folder`, for each file that is needed or optional.
// Returns what a usable copy still lacks; nothing if it has all that it needs.
std::string gather_files(RepositoryFiles needed, const Path& folder,
                         const std::function<bool(const std::string&)>& get);

}  // namespace lathe
