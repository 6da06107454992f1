#pragma once

#include <string>
#include <string_view>

#include "core/json.h"

// What the JSON parsers share. `text` starts on `line` of `file`.
namespace lathe {

// Checks the depth and the number of values before the parser allocates anything.
void check_json_extent(std::string_view text, const std::string& file, int64_t line);

// Throws the library's error as InputError, with its place.
[[noreturn]] void refuse_json(const Json::exception& error, std::string_view text, const std::string& file,
                              int64_t line);

}  // namespace lathe
