#include "formats/python_literal.h"

#include <algorithm>
#include <charconv>

#include "core/ascii.h"
#include "core/error.h"
#include "core/json.h"
#include "core/json_numbers.h"

namespace lathe {
namespace {

// `escape` follows a backslash. Returns how much of it was taken.
size_t append_escape(std::string_view escape, std::string& json) {
  const size_t digits = escape[0] == 'x' ? 2 : escape[0] == 'U' ? 8 : 0;
  const std::string_view hex = escape.substr(1, digits);
  uint32_t code = 0;
  if (digits == 0 ||
      std::from_chars(hex.data(), hex.data() + hex.size(), code, 16).ptr != hex.data() + digits) {
    if (escape[0] != '\'') json += '\\';
    json += escape[0];
    return 1;
  }
  constexpr uint32_t kPlane = 0x10000;
  json += code < kPlane
              ? fmt::format("\\u{:04x}", code)
              : fmt::format("\\u{:04x}\\u{:04x}", 0xd800 + ((code - kPlane) >> 10), 0xdc00 + (code & 0x3ff));
  return 1 + digits;
}

// `text` starts with a quote. Returns the string's length.
size_t append_string(std::string_view text, std::string& json) {
  json += '"';
  size_t at = 1;
  for (; at < text.size() && text[at] != text[0]; ++at) {
    if (text[at] == '\\' && at + 1 < text.size()) {
      at += append_escape(text.substr(at + 1), json);
    } else {
      if (text[at] == '"') json += '\\';
      json += text[at];
    }
  }
  if (at < text.size()) json += '"';
  return std::min(at + 1, text.size());
}

// What is neither Python nor JSON passes through, for the parser to refuse.
std::string as_json(std::string_view text) {
  std::string json;
  while (!(text = trimmed(text)).empty()) {
    const char c = text[0];
    const bool is_mark = std::string_view(",:]}").find(c) != text.npos;
    const std::string_view word = is_mark || c == '[' || c == '{'
                                      ? text.substr(0, 1)
                                      : text.substr(0, text.find_first_of(" \t\r\n,:[]{}()'\"", 1));
    size_t length = word.size();
    if (word == "array" && text.substr(length).starts_with('(')) {
      ++length;
    } else if (word.starts_with("dtype=") && json.ends_with(',')) {
      json.pop_back();
    } else if (c == ')') {
      length = 1;
    } else {
      // NumPy puts no commas between the items of an array.
      if (!is_mark && !json.empty() && std::string_view(",:[{").find(json.back()) == text.npos) json += ',';
      if (c == '\'' || c == '"') {
        length = append_string(text, json);
      } else {
        json += word == "None" ? "null" : word == "True" ? "true" : word == "False" ? "false" : word;
      }
    }
    text.remove_prefix(length);
  }
  return json;
}

}  // namespace

Json parse_literal(std::string_view text, const std::string& name) {
  return parse_json_keeping_digits(as_json(text), name);
}

}  // namespace lathe
