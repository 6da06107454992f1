#pragma once

#include <map>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "core/json.h"
#include "text/pattern.h"

namespace lathe::schema {

// A JSON schema whose keywords have the right shapes, with its references resolved and its patterns compiled.
// The methods take schemas that lie inside root().
class Document {
 public:
  // Throws InputError if it is malformed or too large, or if no validator of ours could check it.
  Document(Json root, std::string origin);
  Document(const Document&) = delete;
  Document& operator=(const Document&) = delete;

  const Json& root() const { return root_; }
  // What its $ref points to. Null if it has none.
  const Json* target_of(const Json& schema) const;
  // The schemas that `schema` gives to an object's member of this name.
  std::vector<const Json*> member_schemas(const Json& schema, const std::string& name) const;
  bool matches(const std::string& pattern, std::string_view text) const;

  // Throws InputError with the origin, the place of `schema` and `cause`.
  [[noreturn]] void refuse(const Json& schema, std::string_view cause) const;

 private:
  void add(const Json& schema, const std::string& place);
  void add_keyword(const Json& schema, const std::string& name, const Json& value, const std::string& place);
  void add_pattern(const Json& schema, const std::string& pattern);
  const Json& resolve(const Json& schema, const std::string& reference) const;
  int nesting_in_place(const Json& schema, int depth, std::unordered_map<const Json*, int>& known) const;

  Json root_;
  std::string origin_;
  std::vector<const Json*> schemas_;  // in the order in which they were found
  std::unordered_map<const Json*, std::string> places_;
  std::unordered_map<const Json*, const Json*> targets_;
  std::map<std::string, Pattern> patterns_;
};

}  // namespace lathe::schema
