#pragma once

#include <compare>
#include <optional>
#include <string>
#include <vector>

#include "generate/constraint/grammar/regex.h"
#include "text/schema/document.h"
#include "text/schema/keywords.h"
#include "text/schema/validator.h"

namespace lathe::grammar {

// The schemas that one value must satisfy together, with $ref and allOf followed.
class Conjunction {
 public:
  struct Keyword {
    const Json* schema = nullptr;  // that has it
    const Json* value = nullptr;
  };

  Conjunction(const schema::Document& document, schema::Budget& budget)
      : document_(&document), budget_(&budget) {}

  // `schema` may be null.
  Conjunction with(const Json* schema) const;
  // With one of the branches of an anyOf or a oneOf.
  Conjunction with_branch(const Json& branches, const Json& branch) const;
  // What one of the value's members, items or keys must satisfy.
  Conjunction of_member(const std::string& name) const;
  Conjunction of_item(int64_t index) const;
  Conjunction of_keyword(std::string_view name) const;

  std::vector<Keyword> all(std::string_view name) const;
  // The first anyOf or oneOf of which no branch has been taken. Its value is null if there is none.
  Keyword open_choice() const;
  Counts counts(std::string_view least, std::string_view most) const;
  bool requires_member(const std::string& name) const;
  // The members that are named under "properties" or "required", in the order in which they are.
  std::vector<std::string> member_names() const;
  int64_t prefix_length() const;

  schema::Types allowed_types() const;
  // Those that are written. Without "type", other keywords show which one is meant.
  schema::Types intended_types() const;
  // If "enum" or "const" lists the values, those of them that satisfy all of the schemas.
  std::optional<std::vector<const Json*>> listed_values() const;
  bool accepts(const Json& value) const;

  // Whether it is plain that no value which is written for this satisfies `other`. `effort` counts down.
  bool excludes(const Conjunction& other, int64_t& effort) const;

  // NOLINTNEXTLINE(modernize-use-nullptr): it means the 0 that an ordering is compared with
  auto operator<=>(const Conjunction&) const = default;

 private:
  void add(const Json& schema);
  // False only if it is never written.
  bool may_write(const Json& value) const;

  const schema::Document* document_;
  schema::Budget* budget_;
  std::vector<const Json*> schemas_, decided_;  // the second holds lists of branches
};

}  // namespace lathe::grammar
