#include "core/json.h"

#include <algorithm>

#include "core/error.h"
#include "core/json_checks.h"
#include "core/json_numbers.h"
#include "core/limits.h"

namespace lathe {
namespace {

// Copying and printing values recurse, so depth is bounded. Real files stay under 20.
constexpr int kMaxNesting = 200;

// The library's message without its error number and position.
std::string cause_of(const std::exception& error) {
  constexpr size_t kLongest = 200;
  const std::string_view message = error.what();
  size_t start = message.find(" - ");
  start = start != message.npos ? start + 3 : message.find("] ") + 2;
  return std::string(message.substr(start, kLongest));
}

// The library gives no position for a number that overflows, but its message quotes the number.
size_t offset_of(const Json::exception& error, std::string_view text) {
  if (const auto* syntax = dynamic_cast<const Json::parse_error*>(&error))
    return std::max<size_t>(syntax->byte, 1) - 1;
  const std::string_view message = error.what();
  const size_t start = message.find('\'') + 1;
  return text.find(message.substr(start, message.rfind('\'') - start));
}

std::string dumped(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

bool has_kept_digits(const Json& value) {
  return value.is_structured() ? std::any_of(value.begin(), value.end(), has_kept_digits) : value.is_binary();
}

// As dumped() lays it out. `margin` starts each new line at this depth.
void print_with_digits(const Json& value, int indent, const std::string& margin, std::string& text) {
  if (!value.is_structured() || value.empty()) {
    const std::optional<std::string_view> digits = kept_digits(value);
    text += digits ? std::string(*digits) : dumped(value, -1);
    return;
  }
  const std::string inner = margin + std::string(std::max(indent, 0), ' ');
  text += value.is_object() ? '{' : '[';
  for (auto entry = value.begin(); entry != value.end(); ++entry) {
    text += (entry == value.begin() ? "" : ",") + inner;
    if (value.is_object()) text += dumped(entry.key(), -1) + (indent < 0 ? ":" : ": ");
    print_with_digits(*entry, indent, inner, text);
  }
  text += margin + (value.is_object() ? '}' : ']');
}

std::string printed(const Json& value, int indent) {
  if (!has_kept_digits(value)) return dumped(value, indent);
  std::string text;
  print_with_digits(value, indent, indent < 0 ? "" : "\n", text);
  return text;
}

}  // namespace

void check_json_extent(std::string_view text, const std::string& file, int64_t line) {
  int depth = 0;
  int64_t values = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    line += c == '\n';
    if (c == '"') {
      in_string = !in_string;
    } else if (in_string) {
      i += c == '\\';
    } else if (c == ']' || c == '}') {
      --depth;
    } else if ((c == '[' || c == '{') && ++depth > kMaxNesting) {
      fail_input("{}:{}: JSON nested more than {} deep. Flatten it.", file, line, kMaxNesting);
    } else if ((c == '[' || c == '{' || c == ',') && ++values > kMaxJsonValues) {
      fail_input("{}:{}: JSON with more than {} values. Split it up.", file, line, kMaxJsonValues);
    }
  }
}

void refuse_json(const Json::exception& error, std::string_view text, const std::string& file, int64_t line) {
  const std::string_view before = text.substr(0, offset_of(error, text));
  fail_input("{}:{}: not valid JSON: {}", file, line + std::count(before.begin(), before.end(), '\n'),
             cause_of(error));
}

Json parse_json(std::string_view text, const std::string& file, int64_t first_line) {
  check_json_extent(text, file, first_line);
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    refuse_json(error, text, file, first_line);
  }
}

Json parse_json_or_null(std::string_view text) {
  try {
    return parse_json(text, "");
  } catch (const InputError&) {
    return nullptr;
  }
}

Json parse_json_object(std::string_view text, const std::string& file) {
  Json value = parse_json(text, file);
  if (!value.is_object()) fail_input("{}: expected a JSON object, found {}", file, value.type_name());
  return value;
}

Json read_json_object(const Path& path) { return parse_json_object(read_small_file(path), path.string()); }

std::string to_line(const Json& value) { return printed(value, -1); }

std::string to_indented(const Json& value, int indent) { return printed(value, indent) + "\n"; }

void write_json(const Path& path, const Json& value) { write_file(path, to_indented(value)); }

}  // namespace lathe
