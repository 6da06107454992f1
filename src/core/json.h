#pragma once

#include <nlohmann/json.hpp>

#include <string>
#include <string_view>

#include "core/json_fwd.h"
#include "core/os/files.h"

namespace lathe {

// Throws InputError as "FILE:LINE: cause", where `text` starts on `first_line` of `file`.
Json parse_json(std::string_view text, const std::string& file, int64_t first_line = 1);

// Reads a file that holds one JSON object.
Json read_json_object(const Path& path);

// One line of text; bytes that are not UTF-8 become U+FFFD.
std::string to_line(const Json& value);

// Indented, through AtomicFile.
void write_json(const Path& path, const Json& value);

}  // namespace lathe
