#include "generate/constraint/grammar/conjunction.h"

#include <algorithm>
#include <set>

#include "core/ascii.h"

namespace lathe::grammar {

using schema::keyword;
using schema::keyword_or_empty;

namespace {

bool only_refers(const Json& schema) {
  for (const auto& [name, value] : schema.items()) {
    if (!is_one_of(name, {"$ref", "title", "description", "default", "examples"})) return false;
  }
  return true;
}

}  // namespace

void Conjunction::add(const Json& schema) {
  const Json* target = document_->target_of(schema);
  // So that all the references to a definition share its rule.
  if (target && only_refers(schema)) return add(*target);
  if (std::find(schemas_.begin(), schemas_.end(), &schema) != schemas_.end()) return;
  schemas_.push_back(&schema);
  if (target) add(*target);
  for (const Json& part : keyword_or_empty(schema, "allOf")) add(part);
}

Conjunction Conjunction::with(const Json* schema) const {
  Conjunction more = *this;
  if (schema) more.add(*schema);
  return more;
}

Conjunction Conjunction::with_branch(const Json& branches, const Json& branch) const {
  Conjunction more = with(&branch);
  more.decided_.push_back(&branches);
  return more;
}

Conjunction Conjunction::of_member(const std::string& name) const {
  Conjunction member(*document_, *budget_);
  for (const Json* schema : schemas_) {
    for (const Json* own : document_->member_schemas(*schema, name)) member.add(*own);
  }
  return member;
}

Conjunction Conjunction::of_item(int64_t index) const {
  Conjunction item(*document_, *budget_);
  for (const Json* schema : schemas_) item = item.with(schema::item_schema(*schema, index));
  return item;
}

Conjunction Conjunction::of_keyword(std::string_view name) const {
  Conjunction inner(*document_, *budget_);
  for (const Keyword& found : all(name)) inner.add(*found.value);
  return inner;
}

std::vector<Conjunction::Keyword> Conjunction::all(std::string_view name) const {
  std::vector<Keyword> found;
  for (const Json* schema : schemas_) {
    if (const Json* value = keyword(*schema, name)) found.push_back({schema, value});
  }
  return found;
}

Conjunction::Keyword Conjunction::open_choice() const {
  for (const char* name : {"anyOf", "oneOf"}) {
    for (const Keyword& found : all(name)) {
      if (std::find(decided_.begin(), decided_.end(), found.value) == decided_.end()) return found;
    }
  }
  return {};
}

Counts Conjunction::counts(std::string_view least, std::string_view most) const {
  const auto count_of = [](const Keyword& found) {
    return static_cast<int64_t>(std::min(found.value->get<double>(), double{kUnbounded}));
  };
  Counts counts;
  for (const Keyword& found : all(least)) counts.least = std::max(counts.least, count_of(found));
  for (const Keyword& found : all(most)) counts.most = std::min(counts.most, count_of(found));
  return counts;
}

bool Conjunction::requires_member(const std::string& name) const {
  return std::any_of(schemas_.begin(), schemas_.end(), [&](const Json* schema) {
    const Json& names = keyword_or_empty(*schema, "required");
    return std::any_of(names.begin(), names.end(),
                       [&](const Json& entry) { return entry.get_ref<const std::string&>() == name; });
  });
}

std::vector<std::string> Conjunction::member_names() const {
  std::vector<std::string> names;
  std::set<std::string> known;
  const auto add_name = [&](const std::string& name) {
    if (known.insert(name).second) names.push_back(name);
  };
  for (const Keyword& found : all("properties")) {
    for (const auto& [name, member] : found.value->items()) add_name(name);
  }
  for (const Keyword& found : all("required")) {
    for (const Json& name : *found.value) add_name(name.get<std::string>());
  }
  return names;
}

int64_t Conjunction::prefix_length() const {
  int64_t length = 0;
  for (const Json* schema : schemas_) length = std::max(length, schema::prefix_length(*schema));
  return length;
}

schema::Types Conjunction::allowed_types() const {
  schema::Types types = schema::kAnyType;
  for (const Json* schema : schemas_) types &= schema::types_of(*schema);
  return types;
}

schema::Types Conjunction::intended_types() const {
  if (allowed_types() != schema::kAnyType) return allowed_types();
  schema::Types types = 0;
  const auto imply = [&](schema::Types type, std::initializer_list<std::string_view> names) {
    for (const std::string_view name : names) types |= all(name).empty() ? 0 : type;
  };
  imply(schema::kObject, {"properties", "required", "additionalProperties", "patternProperties"});
  imply(schema::kArray, {"items", "prefixItems", "minItems", "maxItems"});
  imply(schema::kString, {"pattern", "minLength", "maxLength"});
  imply(schema::kNumber, {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"});
  return types == 0 ? schema::kAnyType : types;
}

std::optional<std::vector<const Json*>> Conjunction::listed_values() const {
  const std::vector<Keyword> constants = all("const"), lists = all("enum");
  if (constants.empty() && lists.empty()) return std::nullopt;
  std::vector<const Json*> values;
  if (!constants.empty()) values.push_back(constants[0].value);
  for (size_t i = 0; constants.empty() && i < lists[0].value->size(); ++i)
    values.push_back(&(*lists[0].value)[i]);
  std::erase_if(values, [&](const Json* value) { return !accepts(*value); });
  return values;
}

bool Conjunction::accepts(const Json& value) const {
  return std::all_of(schemas_.begin(), schemas_.end(), [&](const Json* schema) {
    return schema::validates(*document_, *schema, value, *budget_);
  });
}

// Schemas that combine others are left out. Their parts are in the list too, and a oneOf among them would
// reject the very values that two of its branches share.
bool Conjunction::may_write(const Json& value) const {
  const auto allows = [&](const Json* schema) {
    for (const char* name : {"$ref", "allOf", "anyOf", "oneOf"}) {
      if (keyword(*schema, name)) return true;
    }
    return schema::validates(*document_, *schema, value, *budget_);
  };
  return (intended_types() & schema::type_of_value(value)) != 0 &&
         std::all_of(schemas_.begin(), schemas_.end(), allows);
}

bool Conjunction::excludes(const Conjunction& other, int64_t& effort) const {
  if (--effort < 0) return false;
  if (const auto values = listed_values()) {
    effort -= std::ssize(*values);
    return std::none_of(values->begin(), values->end(),
                        [&](const Json* value) { return other.accepts(*value); });
  }
  if (const Json* branches = open_choice().value) {
    return std::all_of(branches->begin(), branches->end(), [&](const Json& branch) {
      return with_branch(*branches, branch).excludes(other, effort);
    });
  }
  if (const Json* branches = other.open_choice().value) {
    return std::all_of(branches->begin(), branches->end(), [&](const Json& branch) {
      return excludes(other.with_branch(*branches, branch), effort);
    });
  }
  const schema::Types shared = intended_types() & other.allowed_types();
  if (const auto values = other.listed_values())
    return std::none_of(values->begin(), values->end(), [&](const Json* value) { return may_write(*value); });
  if (shared != schema::kObject) return shared == 0;

  // Two objects differ by a member: one that `other` needs and this never has, or one that tells them apart.
  const std::vector<std::string> names = member_names();
  for (const std::string& name : other.member_names()) {
    if (!names.empty() && other.requires_member(name) &&
        std::find(names.begin(), names.end(), name) == names.end())
      return true;
  }
  return std::any_of(names.begin(), names.end(), [&](const std::string& name) {
    const Conjunction own = of_member(name), theirs = other.of_member(name);
    const bool is_nested =
        (own.intended_types() & theirs.allowed_types() & schema::kObject) != 0 && !own.listed_values();
    return requires_member(name) && !is_nested && own.excludes(theirs, effort);
  });
}

}  // namespace lathe::grammar
