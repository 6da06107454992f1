#pragma once

#include <map>
#include <optional>
#include <string>
#include <tuple>

#include "generate/constraint/grammar/conjunction.h"
#include "generate/constraint/grammar/notation.h"

namespace lathe::grammar {

// Writes the grammar of a JSON schema. Everything that it admits satisfies the schema, though not the other
// way round: members come in the schema's order, for one. XGrammar has a converter of its own, but that one
// drops the keywords that it cannot combine, and lets control characters into strings of limited length.
class SchemaWriter {
 public:
  // Unless `is_strict`, a keyword that no grammar can enforce is passed over instead of refused.
  SchemaWriter(Ebnf& ebnf, const Notations& notations, const schema::Document& document, bool is_strict)
      : ebnf_(ebnf), notations_(notations), document_(document), is_strict_(is_strict) {}

  // Both throw InputError, which names the keyword and its place.
  std::string write_json() { return write_root(notations_.json, schema::kAnyType); }
  std::string write_arguments() { return write_root(notations_.arguments, schema::kObject); }

 private:
  // Nothing if no value satisfies the schemas.
  using Written = std::optional<std::string>;

  struct Rule {
    bool is_done = false;
    std::string name;  // given early if the rule refers to itself
  };

  Conjunction conjunction_of(const Json* schema) {
    return Conjunction(document_, ebnf_.validation).with(schema);
  }
  std::string write_root(const Notation& notation, schema::Types types);
  Written write_value(const Conjunction& schemas, const Notation& notation,
                      schema::Types types = schema::kAnyType);
  std::vector<std::string> write_options(const Conjunction& schemas, const Notation& notation,
                                         schema::Types types);
  std::vector<std::string> write_branches(const Conjunction& schemas, const Notation& notation,
                                          schema::Types types);
  std::vector<std::string> write_types(const Conjunction& schemas, const Notation& notation,
                                       schema::Types types);
  Written write_number(const Conjunction& schemas, bool only_integers);
  Written write_string(const Conjunction& schemas, const TextForm& form);
  Written write_pattern(const Conjunction::Keyword& source, const std::string& pattern, Counts length,
                        const TextForm& form);

  // In schema_containers.cpp.
  Written write_array(const Conjunction& schemas, const Notation& notation);
  Written write_object(const Conjunction& schemas, const Notation& notation);
  Written write_named_members(const Conjunction& schemas, const Notation& notation,
                              std::vector<std::string> names);
  Written write_free_member(const Conjunction& schemas, const Notation& notation);

  // Throws if the writer is strict. `keyword` is among `schemas`.
  void unsupported(const Conjunction& schemas, std::string_view keyword, std::string_view why) const;

  Ebnf& ebnf_;
  const Notations& notations_;
  const schema::Document& document_;
  bool is_strict_;
  std::map<std::tuple<Conjunction, const Notation*, schema::Types>, Rule> rules_;
  std::map<const Notation*, Notation> key_notations_;  // in which a string is spelt as a key
  int depth_ = 0;
  bool allows_recursion_ = true, has_recursion_ = false;
  int64_t effort_ = 20'000;  // for telling the branches of oneOf apart
};

}  // namespace lathe::grammar
