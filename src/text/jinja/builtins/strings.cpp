#include "text/jinja/builtins/strings.h"

#include <utf8proc.h>

#include <algorithm>

#include "core/error.h"
#include "text/jinja/print.h"
#include "text/jinja/steps.h"
#include "text/utf8.h"

namespace lathe::jinja {
namespace {

size_t limit_of(const Value& limit) {
  return limit.is_absent() || limit.integer() < 0 ? std::string_view::npos : limit.integer();
}

void add_part(List& parts, std::string_view part) {
  if (parts.size() == kMaxItems) fail_input("a string splits into more than {} parts", kMaxItems);
  parts.emplace_back(part);
}

List split_at_spaces(std::string_view text, size_t limit, Side side) {
  const auto trim = [&](std::string_view part, const auto& drop) {
    return side == Side::left ? trim_start(part, drop) : trim_end(part, drop);
  };
  List parts;
  while (!(text = trim(text, is_python_space)).empty()) {
    const std::string_view rest =
        trim(text, [&](char32_t code) { return parts.size() == limit || !is_python_space(code); });
    add_part(parts, text.substr(side == Side::left ? 0 : rest.size(), text.size() - rest.size()));
    text = rest;
  }
  return parts;
}

List split_at(std::string_view text, std::string_view separator, size_t limit, Side side) {
  if (separator.empty()) fail_input("cannot split at an empty separator");
  spend_on_search(text, separator);
  List parts;
  while (parts.size() < limit) {
    const size_t at = side == Side::left ? text.find(separator) : text.rfind(separator);
    if (at == text.npos) break;
    const std::string_view before = text.substr(0, at);
    const std::string_view after = text.substr(at + separator.size());
    add_part(parts, side == Side::left ? before : after);
    text = side == Side::left ? after : before;
  }
  add_part(parts, text);
  return parts;
}

bool is_line_break(char32_t code) {
  return (code >= '\n' && code <= '\r') || (code >= 0x1c && code <= 0x1e) || code == 0x85 || code == 0x2028 ||
         code == 0x2029;
}

bool has_case(char32_t code) {
  const utf8proc_category_t category = utf8proc_category(static_cast<int32_t>(code));
  return category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LT;
}

bool wants_capital(Case wanted, bool first, char32_t previous) {
  switch (wanted) {
    case Case::lower: return false;
    case Case::upper: return true;
    case Case::capitalized: return first;
    case Case::title: return !has_case(previous);
    default:
      return is_python_space(previous) || std::u32string_view(U"-({[<").find(previous) != std::string::npos;
  }
}

}  // namespace

bool is_python_space(char32_t code) { return is_white_space(code) || (code >= 0x1c && code <= 0x1f); }

int64_t count_characters(std::string_view text) {
  return std::count_if(text.begin(), text.end(), [](char byte) { return !is_continuation_byte(byte); });
}

std::string_view characters(std::string_view text, int64_t first, int64_t last) {
  const auto skip = [](std::string_view part, int64_t count) {
    return trim_start(part, [&](char32_t) { return count-- > 0; });
  };
  text = skip(text, first);
  return text.substr(0, text.size() - skip(text, last - first).size());
}

List split_characters(std::string_view text) {
  List parts;
  while (!text.empty()) {
    const size_t size = character_at(text, 0).size;
    add_part(parts, text.substr(0, size));
    text.remove_prefix(size);
  }
  return parts;
}

std::string_view strip(std::string_view text, const Value& set, Side side) {
  const auto drop = [&](char32_t code) {
    if (set.is_absent()) return is_python_space(code);
    spend(set.shallow_cost());
    std::string character;
    append_character(character, code);
    return set.string().find(character) != std::string::npos;
  };
  if (side != Side::right) text = trim_start(text, drop);
  return side != Side::left ? trim_end(text, drop) : text;
}

List split(std::string_view text, const Value& separator, const Value& limit, Side side) {
  List parts = separator.is_absent() ? split_at_spaces(text, limit_of(limit), side)
                                     : split_at(text, separator.string(), limit_of(limit), side);
  if (side == Side::right) std::reverse(parts.begin(), parts.end());
  return parts;
}

List split_lines(std::string_view text) {
  List lines;
  while (!text.empty()) {
    const std::string_view rest = trim_start(text, [](char32_t code) { return !is_line_break(code); });
    add_part(lines, text.substr(0, text.size() - rest.size()));
    text = rest.empty() ? rest : rest.substr(rest.starts_with("\r\n") ? 2 : character_at(rest, 0).size);
  }
  return lines;
}

std::string join(const List& items, std::string_view separator) {
  std::string text;
  for (size_t i = 0; i < items.size(); ++i) {
    if (i > 0) append_text(text, separator);
    append_text(text, to_text(items[i]));
  }
  return text;
}

std::string replace(std::string_view text, std::string_view from, std::string_view to, const Value& limit) {
  if (!from.empty()) return join(split_at(text, from, limit_of(limit), Side::left), to);
  // An empty string is found before each character, and at the end.
  List parts = split_characters(text);
  parts.emplace_back("");
  std::string result;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (i < limit_of(limit)) append_text(result, to);
    result += parts[i].string();
  }
  return result;
}

std::string change_case(std::string_view text, Case wanted) {
  std::string result;
  char32_t previous = ' ';
  for (size_t at = 0; at < text.size();) {
    const auto [code, size] = character_at(text, at);
    const bool capital = wants_capital(wanted, at == 0, previous);
    if (capital && code == U'\u00df') {
      result += wanted == Case::upper || wanted == Case::title_filter ? "SS" : "Ss";
    } else {
      append_character(result, (capital ? utf8proc_toupper : utf8proc_tolower)(static_cast<int32_t>(code)));
    }
    previous = code;
    at += size;
  }
  return result;
}

}  // namespace lathe::jinja
