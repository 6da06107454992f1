#pragma once

#include <string>
#include <string_view>

namespace lathe {

// Spells control characters other than newline and tab as JSON does (\u001b), so that they cannot drive a
// terminal. JSON keeps its meaning.
std::string escape_controls(std::string_view text);

// The longest start of `text` that is sure to fit, in whole characters. One outside ASCII counts as two
// columns.
std::string_view cut_to_columns(std::string_view text, size_t columns);

}  // namespace lathe
