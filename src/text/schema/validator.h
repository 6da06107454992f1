#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "core/json_fwd.h"

namespace lathe {
namespace schema {

class Document;

// Whether `value` satisfies `schema`, which lies in `document`. As draft 2020-12 says, "format" only
// annotates.
bool validates(const Document& document, const Json& schema, const Json& value);

}  // namespace schema

// Checks texts against a JSON schema. Threads may share one.
class SchemaValidator {
 public:
  // Throws InputError, which starts with `origin`.
  SchemaValidator(const Json& schema, const std::string& origin);

  // Whether it is JSON, and satisfies the schema.
  bool accepts(std::string_view text) const;

 private:
  std::shared_ptr<const schema::Document> document_;
};

}  // namespace lathe
