#pragma once

#include <map>
#include <string>
#include <string_view>

#include "core/os/files.h"

namespace lathe {

// The contents of each entry of a ZIP or ZIP64 archive, by name, as parts of `mapped`, the mapping of `path`.
// Nothing is copied, and checksums are not verified.
// Throws InputError, with a cause that names no file, for a damaged archive or a compressed entry.
std::map<std::string, std::string_view> read_zip_directory(const Path& path, std::string_view mapped);

}  // namespace lathe
