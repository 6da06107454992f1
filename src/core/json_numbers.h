#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "core/json_fwd.h"

// JSON whose numbers keep their digits, for values that may become text.
//
// A number that would print as it was written is an ordinary number. Any other, such as 1.10, 1e5 or an
// integer beyond 64 bits, is a binary value that holds its text. to_line() prints that text.
namespace lathe {

// Like parse_json(). It also reads what Python writes: Infinity keeps its spelling, and NaN, which is how
// pandas marks a missing value, becomes null.
Json parse_json_keeping_digits(std::string_view text, const std::string& file, int64_t first_line = 1);

// The value of a number of either kind.
std::optional<double> number_in(const Json& value);

// The text of a number of the second kind. It points into `value`.
std::optional<std::string_view> kept_digits(const Json& value);

}  // namespace lathe
