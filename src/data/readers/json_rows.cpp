#include "data/readers/json_rows.h"

#include <string>

#include "core/ascii.h"

namespace lathe {

bool starts_like_rows(std::string_view text) {
  text = trimmed(text);
  if (text.starts_with('[')) text = trimmed(text.substr(1));
  return text.starts_with('{') && trimmed(text.substr(1)).starts_with('"');
}

size_t bracketed_length(std::string_view text) {
  constexpr size_t kPastAnyLimit = 1 << 16;  // parse_json() then refuses the nesting
  std::string open;                          // the brackets
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (c == '\n') return kBrokenRow;
      i += c == '\\';
    } else if (c == '{' || c == '[') {
      // A row that lacks its closing brace would swallow the rest of the file.
      if (open.ends_with('{') && !trimmed(text.substr(0, i)).ends_with(':')) return kBrokenRow;
      open += c;
      if (open.size() == kPastAnyLimit) return kBrokenRow;
    } else if (c == '}' || c == ']') {
      open.pop_back();
      if (open.empty()) return i + 1;
    }
  }
  return kUnfinishedRow;
}

std::string_view broken_row(std::string_view rest) {
  const std::string_view first_line = rest.substr(0, rest.find('\n'));
  const bool is_bracketed = rest.starts_with('{') || rest.starts_with('[');
  const bool row_follows = trimmed(rest.substr(first_line.size())).starts_with('{');
  return !is_bracketed || row_follows ? first_line : trimmed(rest);
}

}  // namespace lathe
