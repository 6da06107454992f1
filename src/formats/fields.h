#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

#include "core/json_fwd.h"

// Values in a row. Keys match in any letter case and spacing. Errors leave the file and line to the caller.
namespace lathe {

// Lower case, without spaces, hyphens and underscores.
std::string plain_name(std::string_view name);

// `path` is a key, or keys and list positions joined by dots. Null if there is nothing there.
const Json* find_field(const Json& row, std::string_view path);

// The first of `keys` that holds something other than null.
const Json* find_any(const Json& row, std::initializer_list<std::string_view> keys);

// Refuses a field that is missing or null.
const Json& require_field(const Json& row, std::string_view path);

// Null, white space, or an empty list or object: nothing that could be lost.
bool is_blank(const Json& value);

// A string as it is; a number or a boolean as JSON spells it.
std::string text_of(const Json& value, std::string_view name);

// "id", "text"
std::string list_keys(const Json& object);

}  // namespace lathe
