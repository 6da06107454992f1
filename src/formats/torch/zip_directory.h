#pragma once

#include <map>
#include <string_view>

namespace lathe {

// The contents of each entry of a ZIP or ZIP64 archive, by name, as parts of `archive`. Checksums are not
// read. Weights have to stay mapped, and libzip does not tell where an entry's data starts. minizip does, but
// Debian 12's misreads ZIP64 sizes and offsets. Throws InputError, with a cause that names no file, for a
// damaged archive or a compressed entry.
std::map<std::string_view, std::string_view> read_zip_directory(std::string_view archive);

}  // namespace lathe
