#pragma once

#include <string>
#include <string_view>

#include "text/jinja/value.h"

// Python's string operations, on UTF-8. Indices count characters.
namespace lathe::jinja {

// str.isspace(), which takes in four control characters that are not Unicode white space.
bool is_python_space(char32_t code);

int64_t count_characters(std::string_view text);
std::string_view characters(std::string_view text, int64_t first, int64_t last);
List split_characters(std::string_view text);

enum class Side { left, right, both };

// Strips any of `set`'s characters, or white space if `set` is absent.
std::string_view strip(std::string_view text, const Value& set, Side side);

// Splits at white space if `separator` is absent. At most `limit` cuts, counted from `side`.
List split(std::string_view text, const Value& separator, const Value& limit, Side side);
List split_lines(std::string_view text);
std::string join(const List& items, std::string_view separator);
std::string replace(std::string_view text, std::string_view from, std::string_view to, const Value& limit);

enum class Case {
  lower,
  upper,
  capitalized,
  title,         // str.title(): a capital after anything but a letter
  title_filter,  // |title: a capital after white space, a hyphen or an opening bracket
};

std::string change_case(std::string_view text, Case wanted);

}  // namespace lathe::jinja
