#include <algorithm>

#include "core/error.h"
#include "generate/constraint/grammar/schema_writer.h"
#include "generate/constraint/grammar/sets.h"

namespace lathe::grammar {
namespace {

constexpr size_t kMaxMembers = 1000;

// "properties": {} alone describes an object without members, as it does for a tool that takes no arguments.
bool has_free_members(const Conjunction& schemas) {
  return schemas.all("properties").empty() || !schemas.all("additionalProperties").empty() ||
         !schemas.all("patternProperties").empty();
}

}  // namespace

SchemaWriter::Written SchemaWriter::write_array(const Conjunction& schemas, const Notation& notation) {
  Counts counts = schemas.counts("minItems", "maxItems");
  // The last of these stands for all later items too.
  std::vector<std::string> items;
  const int64_t prefix = std::max<int64_t>(schemas.prefix_length(), 1);
  for (int64_t i = 0; i <= prefix && i < counts.most; ++i) {
    const Written item = write_value(schemas.of_item(i), notation);
    if (item) items.push_back(*item);
    if (!item) counts.most = i;
  }
  if (counts.least > counts.most) return std::nullopt;
  unsupported(schemas, "contains", "is not supported. Use prefixItems.");
  for (const Conjunction::Keyword& unique : schemas.all("uniqueItems")) {
    if (!unique.value->get<bool>() || counts.most <= 1) continue;
    const auto values = schemas.prefix_length() == 0 ? schemas.of_item(0).listed_values() : std::nullopt;
    if (values &&
        std::none_of(values->begin(), values->end(), [](const Json* v) { return v->is_structured(); }))
      return write_set(ebnf_, notations_, notation, *values, counts);
    unsupported(schemas, "uniqueItems",
                "can be enforced only for the values of an enum. Use a list in place of a set.");
  }
  std::string rest;
  if (counts.most > prefix) {
    rest = ebnf_.repeat(sequence({notation.comma, items.back()}),
                        {std::max<int64_t>(counts.least - prefix, 0),
                         counts.most == kUnbounded ? kUnbounded : counts.most - prefix});
  }
  for (int64_t i = std::min(prefix, counts.most) - 1; i >= 0; --i) {
    rest = sequence({i > 0 ? notation.comma : "", items[i], rest});
    if (i >= counts.least) rest = ebnf_.choice({"", rest});
  }
  return sequence({"\"[\"", rest, "\"]\""});
}

SchemaWriter::Written SchemaWriter::write_object(const Conjunction& schemas, const Notation& notation) {
  for (const char* keyword : {"dependentRequired", "dependentSchemas"})
    unsupported(schemas, keyword, "is not supported. Use anyOf.");
  std::vector<std::string> names = schemas.member_names();
  if (names.size() > kMaxMembers)
    fail_input("the schema is too large: an object has more than {} \"properties\". Split it up.",
               kMaxMembers);
  Written members;
  if (!names.empty() || !has_free_members(schemas)) {
    members = write_named_members(schemas, notation, std::move(names));
  } else {
    const Counts counts = schemas.counts("minProperties", "maxProperties");
    // Two free keys might be the same.
    if (counts.least > 1) unsupported(schemas, "minProperties", "above 1 needs as many required properties.");
    const Written member = counts.most > 0 ? write_free_member(schemas, notation) : Written();
    if (member) {
      const Counts more{0, counts.most == kUnbounded ? kUnbounded : counts.most - 1};
      members = sequence({*member, ebnf_.repeat(sequence({notation.comma, *member}), more)});
    }
    if (counts.least == 0) members = members ? ebnf_.choice({"", *members}) : "";
  }
  if (!members) return std::nullopt;
  return sequence({ebnf_.literal(notation.object_opening), *members, ebnf_.literal(notation.object_closing)});
}

// Only the members that the schema names are written, even if it allows others.
SchemaWriter::Written SchemaWriter::write_named_members(const Conjunction& schemas, const Notation& notation,
                                                        std::vector<std::string> names) {
  if (notation.sorts_keys) std::sort(names.begin(), names.end());
  const Conjunction keys = schemas.of_keyword("propertyNames");
  Counts written{0, 0};
  // For the members from one on: if at least one is written and none came before; and if one came before.
  Written first;
  std::string later;
  for (auto name = names.rbegin(); name != names.rend(); ++name) {
    const bool is_required = schemas.requires_member(*name);
    const Written value =
        keys.accepts(*name) ? write_value(schemas.of_member(*name), notation.of_members()) : Written();
    if (!value && is_required) return std::nullopt;
    if (!value) continue;
    written = {written.least + is_required, written.most + 1};
    const std::string member =
        sequence({write_literal_text(ebnf_, notation.key, *name), notation.after_key, *value});
    if (is_required) {
      first = sequence({member, later});
      later = sequence({notation.comma, *first});
      continue;
    }
    if (!later.empty()) later = ebnf_.rule(later);
    const std::string from_here = ebnf_.rule(sequence({member, later}));
    first = first ? ebnf_.choice({from_here, *first}) : from_here;
    later = ebnf_.choice({sequence({notation.comma, from_here}), later});
  }
  const Counts counts = schemas.counts("minProperties", "maxProperties");
  if (counts.least > std::max<int64_t>(written.least, 1))
    unsupported(schemas, "minProperties", "above 1 needs as many required properties.");
  if (counts.most < written.most)
    unsupported(schemas, "maxProperties", "must leave room for all the properties.");
  if (written.least > 0 || counts.least > 0) return first;
  return first ? ebnf_.choice({"", *first}) : "";
}

// A key that the model chooses, with its value.
SchemaWriter::Written SchemaWriter::write_free_member(const Conjunction& schemas, const Notation& notation) {
  const Conjunction keys = schemas.of_keyword("propertyNames");
  Conjunction values = schemas.of_keyword("additionalProperties");
  const std::vector<Conjunction::Keyword> patterned = schemas.all("patternProperties");
  Written key;
  if (patterned.size() == 1 && patterned[0].value->size() == 1 && schemas.all("propertyNames").empty()) {
    const auto [owner, patterns] = patterned[0];
    key = write_pattern(patterned[0], patterns->begin().key(), {}, notation.key);
    // Its own "additionalProperties" is about the keys that do not match.
    values = conjunction_of(&patterns->front());
    for (const Conjunction::Keyword& other : schemas.all("additionalProperties")) {
      if (other.schema != owner) values = values.with(other.value);
    }
  } else {
    unsupported(schemas, "patternProperties",
                "is supported only with one pattern, and without propertyNames.");
    key = write_value(keys,
                      key_notations_.try_emplace(&notation, Notation{.string = notation.key}).first->second,
                      schema::kString);
  }
  const Written value = write_value(values, notation.of_members());
  return key && value ? ebnf_.rule(sequence({*key, notation.after_key, *value})) : Written();
}

}  // namespace lathe::grammar
