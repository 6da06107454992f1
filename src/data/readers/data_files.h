#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/os/files.h"
#include "hub/datasets.h"

// What the names of users' files and folders say.
namespace lathe {

enum class DataFormat : uint8_t { json, table, text, columns };

// In lower case, and before that of any compression.
std::string data_extension(const Path& path);
// By that extension. Empty if it says nothing.
std::optional<DataFormat> format_by_name(const Path& path);

// "FILE:LINE", or "FILE: row N" for Parquet and Arrow, which have no lines.
std::string place_in(const Path& file, int64_t line);
// "line" or "row"
const char* unit_of_places(const Path& file);

// The files of rows in a folder and below it, or else its text files, in the order of their paths.
std::vector<Path> data_in_folder(const Path& folder);

// Replaces each folder with its data files, and warns about files that are left out. A missing path is
// refused now, before hours of work. A dataset of the hub is fetched, by `split` unless its path names one.
std::vector<Path> data_files(const std::vector<Path>& paths, DatasetSplit split = DatasetSplit::train);

}  // namespace lathe
