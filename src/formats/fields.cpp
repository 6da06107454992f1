#include "formats/fields.h"

#include "core/ascii.h"
#include "core/error.h"
#include "core/json.h"
#include "core/json_numbers.h"

namespace lathe {
namespace {

const Json* find_step(const Json& parent, std::string_view step) {
  if (parent.is_array()) {
    const auto index = parse_number<size_t>(step);
    return index && *index < parent.size() ? &parent[*index] : nullptr;
  }
  if (!parent.is_object()) return nullptr;
  const auto& members = parent.get_ref<const Json::object_t&>();
  if (const auto exact = members.find(step); exact != members.end()) return &exact->second;
  const std::string wanted = plain_name(step);
  const Json* found = nullptr;
  for (const auto& [key, value] : members) {
    if (plain_name(key) != wanted) continue;
    if (found) fail_input("more than one key could be \"{}\" (found {}). Keep one.", step, list_keys(parent));
    found = &value;
  }
  return found;
}

}  // namespace

std::string plain_name(std::string_view name) {
  std::string plain(name);
  size_t size = 0;
  bool is_ascii = true;
  for (const char c : name) {
    if (c == ' ' || c == '\t' || c == '\n' || c == '_' || c == '-') continue;
    plain[size++] = c >= 'A' && c <= 'Z' ? static_cast<char>(c + 'a' - 'A') : c;
    is_ascii &= static_cast<uint8_t>(c) < 0x80;
  }
  plain.resize(size);
  if (is_ascii) return plain;
  // The no-break space, zero-width space and byte-order mark that come along with pasted names.
  for (const std::string_view unseen : {"\u00A0", "\u200B", "\uFEFF"}) {
    for (size_t at = 0; (at = plain.find(unseen, at)) != plain.npos;) plain.erase(at, unseen.size());
  }
  return plain;
}

const Json* find_field(const Json& row, std::string_view path) {
  if (const Json* whole = find_step(row, path)) return whole;
  const size_t dot = path.find('.');
  const Json* child = dot == path.npos ? nullptr : find_step(row, path.substr(0, dot));
  return child ? find_field(*child, path.substr(dot + 1)) : nullptr;
}

const Json* find_any(const Json& row, std::initializer_list<std::string_view> keys) {
  for (const std::string_view key : keys) {
    if (const Json* value = find_step(row, key); value && !value->is_null()) return value;
  }
  return nullptr;
}

const Json& require_field(const Json& row, std::string_view path) {
  const Json* value = find_field(row, path);
  if (value && !value->is_null()) return *value;
  fail_input("\"{}\" is {} (found {}). Fill it in or remove the row.", path, value ? "null" : "missing",
             list_keys(row));
}

bool is_blank(const Json& value) {
  return value.is_string() ? trimmed(value.get_ref<const std::string&>()).empty() : value.empty();
}

std::string text_of(const Json& value, std::string_view name) {
  if (value.is_string()) return value.get<std::string>();
  if (kept_digits(value).value_or("").ends_with("Infinity"))
    fail_input("\"{}\" is {}, which is not text. Fill it in or remove the row.", name, to_line(value));
  if (number_in(value) || value.is_boolean()) return to_line(value);
  if (value.is_object()) {
    fail_input("\"{0}\" is an object (with {1}), not text. Name a path into it, such as {0}.KEY.", name,
               list_keys(value));
  }
  fail_input("\"{0}\" is a list, not text. Name a path into it, such as {0}.0.", name);
}

std::string list_keys(const Json& object) {
  constexpr size_t kEnough = 300;
  std::string keys;
  for (const auto& member : object.items()) {
    if (keys.size() > kEnough) return keys + "...";
    keys += (keys.empty() ? "" : ", ") + to_line(member.key());
  }
  return keys.empty() ? "no keys" : keys;
}

}  // namespace lathe
