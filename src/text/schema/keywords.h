#pragma once

#include <cstdint>
#include <string_view>

#include "core/json_fwd.h"

// Reads the keywords of a JSON schema whose shape has been checked.
namespace lathe::schema {

// A set of types. "number" is both kInteger and kFraction.
using Types = uint32_t;
constexpr Types kNull = 1, kBoolean = 2, kInteger = 4, kFraction = 8, kString = 16, kArray = 32, kObject = 64;
constexpr Types kNumber = kInteger | kFraction, kAnyType = 127;

// Null if `schema` lacks it, or is no object.
const Json* keyword(const Json& schema, std::string_view name);
// The same, but an empty array stands in, so that it can be looped over.
const Json& keyword_or_empty(const Json& schema, std::string_view name);

// Nothing for an unknown name.
Types type_named(const Json& name);
// Those that its "type" allows.
Types types_of(const Json& schema);
Types type_of_value(const Json& value);

// How many items have a schema of their own, and the schema of an item, if any. Both read older drafts too.
int64_t prefix_length(const Json& schema);
const Json* item_schema(const Json& schema, int64_t index);

// Exact for all 64-bit integers.
long double exact_number(const Json& number);

}  // namespace lathe::schema
