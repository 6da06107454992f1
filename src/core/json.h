#pragma once

#include <nlohmann/json.hpp>

#include <string>
#include <string_view>

#include "core/containers/ordered_map.h"
#include "core/json_fwd.h"
#include "core/os/files.h"

namespace lathe {

// Throws InputError as "FILE:LINE: cause", where `text` starts on `first_line` of `file`.
Json parse_json(std::string_view text, const std::string& file, int64_t first_line = 1);

// Null where parse_json() would throw.
Json parse_json_or_null(std::string_view text);

// These two also refuse any value but an object.
Json parse_json_object(std::string_view text, const std::string& file);
Json read_json_object(const Path& path);

// Use these and parse_json(), not Json::dump() and Json::parse(), which take seconds to compile in each unit.
// Bytes that are not UTF-8 become U+FFFD.
std::string to_line(const Json& value);
std::string to_indented(const Json& value, int indent = 2);  // ends with a newline

// Indented, through AtomicFile.
void write_json(const Path& path, const Json& value);

}  // namespace lathe
