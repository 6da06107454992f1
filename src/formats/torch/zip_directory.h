#pragma once

#include <map>
#include <string_view>

namespace lathe {

// The contents of each entry of a ZIP or ZIP64 archive, by name, as parts of `archive`. libzip can only copy
// an entry out, and weights have to stay mapped. Checksums are not read.
// Throws InputError, with a cause that names no file, for a damaged archive or a compressed entry.
std::map<std::string_view, std::string_view> read_zip_directory(std::string_view archive);

}  // namespace lathe
