#include "text/schema/keywords.h"

#include <cmath>
#include <utility>

#include "core/json.h"

namespace lathe::schema {
namespace {

const Json* prefix_items(const Json& schema) {
  const Json* items = keyword(schema, "items");
  return items && items->is_array() ? items : keyword(schema, "prefixItems");
}

}  // namespace

const Json* keyword(const Json& schema, std::string_view name) {
  if (!schema.is_object()) return nullptr;
  const auto& members = schema.get_ref<const Json::object_t&>();
  const auto found = members.find(name);
  return found == members.end() ? nullptr : &found->second;
}

const Json& keyword_or_empty(const Json& schema, std::string_view name) {
  static const Json kEmpty = Json::array();
  const Json* value = keyword(schema, name);
  return value ? *value : kEmpty;
}

Types type_named(const Json& name) {
  constexpr std::pair<std::string_view, Types> kNames[] = {
      {"null", kNull},     {"boolean", kBoolean}, {"integer", kInteger}, {"number", kNumber},
      {"string", kString}, {"array", kArray},     {"object", kObject}};
  for (const auto& [word, types] : kNames) {
    if (name.is_string() && name.get_ref<const std::string&>() == word) return types;
  }
  return 0;
}

Types types_of(const Json& schema) {
  const Json* type = keyword(schema, "type");
  if (!type) return schema.is_boolean() && !schema.get<bool>() ? 0 : kAnyType;
  Types types = 0;
  for (const Json& name : *type) types |= type_named(name);  // a string is its own only item
  return types;
}

Types type_of_value(const Json& value) {
  if (value.is_number()) return std::floor(value.get<double>()) == value.get<double>() ? kInteger : kFraction;
  if (value.is_structured()) return value.is_array() ? kArray : kObject;
  if (value.is_string()) return kString;
  return value.is_boolean() ? kBoolean : kNull;
}

int64_t prefix_length(const Json& schema) {
  const Json* prefix = prefix_items(schema);
  return prefix ? std::ssize(*prefix) : 0;
}

const Json* item_schema(const Json& schema, int64_t index) {
  if (index < prefix_length(schema)) return &(*prefix_items(schema))[index];
  const Json* items = keyword(schema, "items");
  return items && items->is_array() ? keyword(schema, "additionalItems") : items;
}

long double exact_number(const Json& number) {
  if (number.is_number_unsigned()) return static_cast<long double>(number.get<uint64_t>());
  return number.is_number_integer() ? static_cast<long double>(number.get<int64_t>()) : number.get<double>();
}

}  // namespace lathe::schema
