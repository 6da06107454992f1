#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/options/fields.h"

namespace lathe {

struct ToolUse;

// What an answer must look like. At most one of the first four is set.
struct ConstraintOptions {
  std::string json_schema;  // JSON text
  bool json_object = false;
  std::optional<std::string> regex;
  std::vector<std::string> choices;
  std::shared_ptr<const ToolUse> tools;  // the answer may, or must, be calls instead

  bool has_format() const { return !json_schema.empty() || json_object || regex || !choices.empty(); }
  bool needs_grammar() const;
};

void add_constraint_fields(Fields& fields, ConstraintOptions& options);

}  // namespace lathe
