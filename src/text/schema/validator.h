#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "core/json_fwd.h"

namespace lathe {
namespace schema {

class Document;

// Schemas that refer to one another can take exponential time. Checks that share a budget throw InputError
// once they have used it up.
struct Budget {
  int64_t steps = 20'000'000;  // each is one comparison of two values
};

// Whether `value` satisfies `schema`, which lies in `document`. As draft 2020-12 says, "format" only
// annotates.
bool validates(const Document& document, const Json& schema, const Json& value, Budget& budget);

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
