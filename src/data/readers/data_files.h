#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/os/files.h"

// What the names of users' files and folders say.
namespace lathe {

enum class DataFormat : uint8_t { json, table, text, columns };

// By the extension before that of any compression. Empty if it says nothing.
std::optional<DataFormat> format_by_name(const Path& path);

// "FILE:LINE", or "FILE: row N" for Parquet and Arrow, which have no lines.
std::string place_in(const Path& file, int64_t line);
// "line" or "row"
const char* unit_of_places(const Path& file);

// The files of rows in a folder and below it, or else its text files, in the order of their paths.
std::vector<Path> data_in_folder(const Path& folder);

// Replaces each folder with its data files, and warns about files that are left out. A missing path is
// refused now, before hours of work.
std::vector<Path> data_files(const std::vector<Path>& paths);

}  // namespace lathe
