#pragma once

#include <string_view>

#include "core/os/files.h"

namespace lathe {

// For a file that is about to be read as plain text, and starts with `start`. Warns if it is markup,
// structured data or binary. A name such as .txt says that markup is meant.
void warn_unless_prose(const Path& path, std::string_view start);

}  // namespace lathe
