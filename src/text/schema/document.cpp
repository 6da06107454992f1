#include "text/schema/document.h"

#include <algorithm>
#include <charconv>

#include "core/ascii.h"
#include "core/error.h"
#include "text/schema/keywords.h"

namespace lathe::schema {
namespace {

constexpr size_t kMaxSchemas = 10'000, kMaxPatterns = 200, kLongestPlace = 200;
// How many schemas may apply to one value through one another. It also ends circular references.
constexpr int kMaxNestingInPlace = 32;

// A schema's patterns are ECMAScript's, and Pattern reads Oniguruma's.
std::string in_oniguruma_dialect(std::string_view pattern) {
  std::string result = "(?-m)";
  bool in_class = false;
  for (size_t i = 0; i < pattern.size(); ++i) {
    const char c = pattern[i];
    if (pattern.substr(i).starts_with("\\u") && i + 6 <= pattern.size()) {
      result += fmt::format("\\x{{{}}}", pattern.substr(i + 2, 4));
      i += 5;
    } else if (c == '\\') {
      result += pattern.substr(i++, 2);
    } else {
      if (in_class && (c == '[' || c == '&')) result += '\\';
      if (c == '[' || c == ']') in_class = c == '[';
      result += c;
    }
  }
  return result;
}

// One step of a JSON pointer in a URI's fragment.
std::string unescaped_step(std::string_view step) {
  std::string name;
  for (size_t i = 0; i < step.size(); ++i) {
    uint8_t byte = 0;
    const char* digits = step.data() + i + 1;
    const bool is_escape = step[i] == '%' && i + 2 < step.size() &&
                           std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
    name += is_escape ? static_cast<char>(byte) : step[i];
    if (is_escape) i += 2;
  }
  return replace_all(replace_all(name, "~1", "/"), "~0", "~");
}

bool is_list_of_names(const Json& value) {
  return value.is_array() &&
         std::all_of(value.begin(), value.end(), [](const Json& v) { return v.is_string(); });
}

// What a keyword that holds no schemas should have been. Null if it is in order, or is only an annotation.
const char* expected_shape(const std::string& name, const Json& value) {
  const auto unless = [](bool holds, const char* shape) { return holds ? nullptr : shape; };
  if (name == "type") {
    return unless(!value.empty() && !value.is_object() && std::all_of(value.begin(), value.end(), type_named),
                  "null, boolean, integer, number, string, array or object, or a list of them");
  }
  if (is_one_of(name, {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}))
    return unless(value.is_number(), "a number");
  if (is_one_of(name, {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties",
                       "minContains", "maxContains"}))
    return unless(type_of_value(value) == kInteger && value.get<double>() >= 0, "a whole number from 0 up");
  if (name == "multipleOf") return unless(value.is_number() && value.get<double>() > 0, "a number above 0");
  if (is_one_of(name, {"pattern", "format", "$ref"})) return unless(value.is_string(), "a string");
  if (name == "enum") return unless(value.is_array(), "a list");
  if (name == "required") return unless(is_list_of_names(value), "a list of names");
  if (name == "uniqueItems") return unless(value.is_boolean(), "true or false");
  if (name != "dependentRequired") return nullptr;
  return unless(value.is_object() && std::all_of(value.begin(), value.end(), is_list_of_names),
                "an object with lists of names");
}

}  // namespace

Document::Document(Json root, std::string origin) : root_(std::move(root)), origin_(std::move(origin)) {
  add(root_, "#");
  // Definitions count only once something refers to them, so the list grows here.
  for (size_t done = 0; done < schemas_.size();) {
    const Json& schema = *schemas_[done++];
    const Json* reference = keyword(schema, "$ref");
    if (!reference) continue;
    const auto& text = reference->get_ref<const std::string&>();
    add(*(targets_[&schema] = &resolve(schema, text)), text);
  }
  std::unordered_map<const Json*, int> known;
  for (const Json* schema : schemas_) nesting_in_place(*schema, 0, known);
}

void Document::add(const Json& schema, const std::string& place) {
  if (!places_.emplace(&schema, repair_utf8(std::string_view(place).substr(0, kLongestPlace))).second) return;
  schemas_.push_back(&schema);
  if (schemas_.size() > kMaxSchemas)
    fail_input("{}: is too large: it holds more than {} schemas. Simplify it.", origin_, kMaxSchemas);
  if (schema.is_boolean()) return;
  if (!schema.is_object()) refuse(schema, fmt::format("expected a schema, not a {}.", schema.type_name()));
  const std::string own = places_.at(&schema);
  for (const auto& [name, value] : schema.items())
    add_keyword(schema, name, value, fmt::format("{}/{}", own, name));
}

void Document::add_keyword(const Json& schema, const std::string& name, const Json& value,
                           const std::string& place) {
  const auto expect = [&](const char* shape) {
    refuse(schema, fmt::format("\"{}\" must be {}.", name, shape));
  };
  if (is_one_of(name, {"allOf", "anyOf", "oneOf", "prefixItems"}) || (name == "items" && value.is_array())) {
    if (!value.is_array()) expect("a list of schemas");
    for (size_t i = 0; i < value.size(); ++i) add(value[i], fmt::format("{}/{}", place, i));
  } else if (is_one_of(name, {"properties", "patternProperties", "dependentSchemas"})) {
    if (!value.is_object()) expect("an object of schemas");
    for (const auto& [key, member] : value.items()) {
      if (name == "patternProperties") add_pattern(schema, key);
      add(member, fmt::format("{}/{}", place, key));
    }
  } else if (is_one_of(name, {"items", "additionalItems", "additionalProperties", "propertyNames", "contains",
                              "not", "if", "then", "else"})) {
    add(value, place);
  } else if (is_one_of(name, {"unevaluatedProperties", "unevaluatedItems", "dependencies", "$dynamicRef",
                              "$recursiveRef"})) {
    refuse(schema, fmt::format("\"{}\" is not supported. Leave it out.", name));
  } else if (const char* shape = expected_shape(name, value)) {
    expect(shape);
  } else if (name == "pattern") {
    add_pattern(schema, value.get<std::string>());
  }
}

void Document::add_pattern(const Json& schema, const std::string& pattern) {
  if (patterns_.contains(pattern)) return;
  if (patterns_.size() == kMaxPatterns)
    fail_input("{}: is too large: it holds more than {} patterns. Simplify it.", origin_, kMaxPatterns);
  try {
    patterns_.emplace(pattern, Pattern::regex(in_oniguruma_dialect(pattern)));
  } catch (const InputError& error) {
    refuse(schema, fmt::format("\"pattern\": {}.", replace_all(error.what(), "(?-m)", "", 1)));
  }
}

const Json& Document::resolve(const Json& schema, const std::string& reference) const {
  if (reference != "#" && !reference.starts_with("#/"))
    refuse(schema, fmt::format("\"$ref\" to {} is not supported. Refer to #/$defs/NAME.", reference));
  const Json* target = &root_;
  for (std::string_view rest = std::string_view(reference).substr(1); !rest.empty();) {
    const size_t end = std::min(rest.find('/', 1), rest.size());
    const std::string step = unescaped_step(rest.substr(1, end - 1));
    const size_t index = parse_number<size_t>(step).value_or(SIZE_MAX);
    target = target->is_array() && index < target->size() ? &(*target)[index] : keyword(*target, step);
    if (!target) refuse(schema, fmt::format("\"$ref\" points to {}, which does not exist.", reference));
    rest.remove_prefix(end);
  }
  return *target;
}

int Document::nesting_in_place(const Json& schema, int depth,
                               std::unordered_map<const Json*, int>& known) const {
  const auto found = known.find(&schema);
  if (depth + (found == known.end() ? 0 : found->second) > kMaxNestingInPlace) {
    refuse(schema, fmt::format("\"$ref\" goes in a circle, or schemas are combined more than {} deep.",
                               kMaxNestingInPlace));
  }
  if (found != known.end()) return found->second;
  int below = 0;
  const auto visit = [&](const Json* inner) {
    if (inner) below = std::max(below, 1 + nesting_in_place(*inner, depth + 1, known));
  };
  visit(target_of(schema));
  for (const char* name : {"not", "if", "then", "else"}) visit(keyword(schema, name));
  for (const char* name : {"allOf", "anyOf", "oneOf", "dependentSchemas"}) {
    for (const Json& inner : keyword_or_empty(schema, name)) visit(&inner);
  }
  return known[&schema] = below;
}

const Json* Document::target_of(const Json& schema) const {
  const auto found = targets_.find(&schema);
  return found == targets_.end() ? nullptr : found->second;
}

std::vector<const Json*> Document::member_schemas(const Json& schema, const std::string& name) const {
  std::vector<const Json*> found;
  if (const Json* own = keyword(keyword_or_empty(schema, "properties"), name)) found.push_back(own);
  for (const auto& [pattern, member] : keyword_or_empty(schema, "patternProperties").items()) {
    if (matches(pattern, name)) found.push_back(&member);
  }
  if (const Json* other = keyword(schema, "additionalProperties"); other && found.empty())
    found.push_back(other);
  return found;
}

bool Document::matches(const std::string& pattern, std::string_view text) const {
  return patterns_.at(pattern).find(text).has_value();
}

void Document::refuse(const Json& schema, std::string_view cause) const {
  fail_input("{}: at {}: {}", origin_, places_.at(&schema), cause);
}

}  // namespace lathe::schema
