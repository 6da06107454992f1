#pragma once

#include <string>

#include "train/checkpoint/checkpoint.h"

// checkpoint.json
namespace lathe {

std::string manifest_of(const Checkpoint& checkpoint);

// Nothing if the text is not what was written. Throws InputError, naming `file`, for a later version.
std::optional<Checkpoint> parse_manifest(const std::string& text, const Path& file);

}  // namespace lathe
