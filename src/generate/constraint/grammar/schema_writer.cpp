#include "generate/constraint/grammar/schema_writer.h"

#include <algorithm>

#include "core/error.h"
#include "generate/constraint/grammar/numbers.h"

namespace lathe::grammar {
namespace {

constexpr int kMaxSchemaNesting = 100;
constexpr size_t kMaxListedValues = 2000;

// pydantic offers a Decimal as a number, or as a string with a lookahead. The number is enough.
bool is_decimal_as_string(const Json& branch) {
  const Json* pattern = schema::keyword(branch, "pattern");
  return pattern && pattern->get_ref<const std::string&>().starts_with("^(?!^[-+.]*$)");
}

}  // namespace

void SchemaWriter::unsupported(const Conjunction& schemas, std::string_view keyword,
                               std::string_view why) const {
  const std::vector<Conjunction::Keyword> found = schemas.all(keyword);
  if (is_strict_ && !found.empty())
    document_.refuse(*found[0].schema, fmt::format("\"{}\" {}", keyword, why));
}

std::string SchemaWriter::write_root(const Notation& notation, schema::Types types) {
  const Written root = write_value(conjunction_of(&document_.root()), notation, types);
  bool has_value = root.has_value();
  if (has_value && has_recursion_) {
    // A schema that always holds itself has a grammar, but no answer that ends.
    Ebnf scratch;
    SchemaWriter finite(scratch, notations_, document_, is_strict_);
    finite.allows_recursion_ = false;
    has_value = finite.write_value(conjunction_of(&document_.root()), notation, types).has_value();
  }
  if (!root || !has_value)
    document_.refuse(document_.root(), "no value that can be written satisfies it. Loosen it.");
  return *root;
}

SchemaWriter::Written SchemaWriter::write_value(const Conjunction& schemas, const Notation& notation,
                                                schema::Types types) {
  const auto [entry, is_new] = rules_.try_emplace({schemas, &notation, types});
  Rule& rule = entry->second;
  if (!is_new && !rule.is_done && rule.name.empty() && allows_recursion_) {
    rule.name = ebnf_.new_name();
    has_recursion_ = true;
  }
  if (!is_new) return rule.name.empty() ? Written() : rule.name;
  ebnf_.spend(2);
  if (++depth_ > kMaxSchemaNesting)
    document_.refuse(document_.root(),
                     fmt::format("it is nested more than {} deep. Flatten it.", kMaxSchemaNesting));
  const std::vector<std::string> options = write_options(schemas, notation, types);
  --depth_;
  rule.is_done = true;
  if (options.empty() && !allows_recursion_) {
    rules_.erase(entry);  // it may have failed only for want of a rule that was still open
    return std::nullopt;
  }
  if (rule.name.empty()) return options.empty() ? Written() : rule.name = ebnf_.rule(alternatives(options));
  if (options.empty())
    document_.refuse(document_.root(), "no value satisfies a schema that refers to itself.");
  ebnf_.define(rule.name, alternatives(options));
  return rule.name;
}

std::vector<std::string> SchemaWriter::write_options(const Conjunction& schemas, const Notation& notation,
                                                     schema::Types types) {
  for (const Conjunction::Keyword& list : schemas.all("enum")) {
    ebnf_.spend(static_cast<double>(std::min(list.value->size(), kMaxListedValues)));
    if (list.value->size() > kMaxListedValues)
      document_.refuse(*list.schema,
                       fmt::format("\"enum\" is too large: the most is {} values.", kMaxListedValues));
  }
  // Listed values are checked against every keyword, so any may stand beside them.
  if (const auto values = schemas.listed_values()) {
    std::vector<std::string> options;
    for (const Json* value : *values) {
      if ((schema::type_of_value(*value) & types) != 0)
        options.push_back(notations_.write_constant(ebnf_, *value, notation));
    }
    return options;
  }
  if (schemas.open_choice().value) return write_branches(schemas, notation, types);
  for (const char* keyword : {"not", "if"})
    unsupported(schemas, keyword, "is not supported. Use anyOf or enum.");
  const schema::Types intended = types & schemas.intended_types();
  if (notation.after_json.empty()) return write_types(schemas, notation, intended);

  std::vector<std::string> options = write_types(schemas, notations_.json, intended & ~schema::kString);
  // Some templates print these as Python does.
  if ((intended & schema::kBoolean) != 0) options.insert(options.end(), {"\"True\"", "\"False\""});
  if ((intended & schema::kNull) != 0) options.emplace_back("\"None\"");
  for (std::string& option : options) option = sequence({option, ebnf_.literal(notation.after_json)});
  const Written text = (intended & schema::kString) != 0 ? write_string(schemas, notation.string) : Written();
  if (text) options.push_back(*text);
  return options;
}

std::vector<std::string> SchemaWriter::write_branches(const Conjunction& schemas, const Notation& notation,
                                                      schema::Types types) {
  const auto [owner, branches] = schemas.open_choice();
  const bool is_exclusive = branches == schema::keyword(*owner, "oneOf");
  std::vector<std::string> options;
  for (const Json& branch : *branches) {
    if (!options.empty() && is_decimal_as_string(branch)) continue;
    const Conjunction taken = schemas.with_branch(*branches, branch);
    for (size_t i = 0; is_exclusive && is_strict_ && i < branches->size(); ++i) {
      const Json& other = (*branches)[i];
      if (&other != &branch && !taken.excludes(conjunction_of(&other), effort_)) {
        document_.refuse(
            *owner,
            "\"oneOf\" is supported only if its branches differ in type, or by a required member. "
            "Use anyOf.");
      }
    }
    if (const Written option = write_value(taken, notation, types)) options.push_back(*option);
  }
  return options;
}

std::vector<std::string> SchemaWriter::write_types(const Conjunction& schemas, const Notation& notation,
                                                   schema::Types types) {
  std::vector<std::string> options;
  const auto has = [&](schema::Types type) { return (types & type) != 0; };
  const auto add = [&](const Written& option) {
    if (option) options.push_back(*option);
  };
  if (has(schema::kNull)) add("\"null\"");
  if (has(schema::kBoolean)) options.insert(options.end(), {"\"true\"", "\"false\""});
  if (has(schema::kInteger)) add(write_number(schemas, !has(schema::kFraction)));
  if (has(schema::kString)) add(write_string(schemas, notation.string));
  if (has(schema::kArray)) add(write_array(schemas, notation));
  if (has(schema::kObject)) add(write_object(schemas, notation));
  return options;
}

SchemaWriter::Written SchemaWriter::write_number(const Conjunction& schemas, bool only_integers) {
  const std::vector<Conjunction::Keyword> steps = schemas.all("multipleOf");
  if (steps.size() == 1 && can_write_multiples(schemas, *steps[0].value))
    return write_multiples(ebnf_, schemas, *steps[0].value);
  unsupported(
      schemas, "multipleOf",
      "is supported only for one whole number, with no bound but the sign or with at most 2000 multiples "
      "in range.");
  return write_numbers(ebnf_, schemas, only_integers);
}

SchemaWriter::Written SchemaWriter::write_string(const Conjunction& schemas, const TextForm& form) {
  const Counts length = schemas.counts("minLength", "maxLength");
  if (length.least > length.most) return std::nullopt;
  const std::vector<Conjunction::Keyword> patterns = schemas.all("pattern");
  for (const Conjunction::Keyword& other : patterns) {
    if (*other.value != *patterns[0].value)
      unsupported(schemas, "pattern", "cannot be combined with another.");
  }
  if (!patterns.empty())
    return write_pattern(patterns[0], patterns[0].value->get<std::string>(), length, form);
  for (const Conjunction::Keyword& format : schemas.all("format")) {
    if (const auto pattern = regex_of_format(format.value->get_ref<const std::string&>()))
      return write_pattern(format, *pattern, length, form);
  }
  return write_any_text(ebnf_, form, length);
}

SchemaWriter::Written SchemaWriter::write_pattern(const Conjunction::Keyword& source,
                                                  const std::string& pattern, Counts length,
                                                  const TextForm& form) {
  Regex regex;
  try {
    regex = parse_regex(pattern, Anchoring::search);
    if (!limit_length(regex, length)) fail_input("it cannot be combined with this minLength or maxLength");
  } catch (const InputError& error) {
    if (!is_strict_) return write_any_text(ebnf_, form, length);
    const bool is_format = source.value == schema::keyword(*source.schema, "format");
    document_.refuse(*source.schema,
                     fmt::format("\"{}\": {}.", is_format ? "format" : "pattern", error.what()));
  }
  return write_regex(ebnf_, form, regex);
}

}  // namespace lathe::grammar
