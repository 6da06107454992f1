#pragma once

#include <string>
#include <string_view>

#include "core/json_fwd.h"

namespace lathe {

// JSON, or a list or dict as Python and NumPy print it, which is how pandas and datasets put one in a cell.
// Nothing is evaluated. Errors are parse_json()'s, and start with `name`.
Json parse_literal(std::string_view text, const std::string& name);

}  // namespace lathe
