#pragma once

#include <string>

#include "chat/output/call_format.h"
#include "core/json_fwd.h"
#include "generate/constraint/grammar/texts.h"

namespace lathe::grammar {

// How values are spelt: as JSON, or as a tool call's arguments in another syntax.
struct Notation {
  TextForm string, key;
  std::string object_opening = "{", object_closing = "}";
  std::string after_key, comma;  // expressions
  // If not empty, only strings have this notation. Other values are JSON, followed by this text.
  std::string after_json;
  bool sorts_keys = false;
  const Notation* members = nullptr;  // of an object; null for the same

  const Notation& of_members() const { return members ? *members : *this; }
};

// They refer to one another, so they stay in place.
struct Notations {
  Notations(Ebnf& ebnf, const CallFormat* calls);
  Notations(const Notations&) = delete;
  Notations& operator=(const Notations&) = delete;

  std::string write_constant(Ebnf& ebnf, const Json& value, const Notation& notation) const;

  Notation json;
  Notation arguments, argument;  // the object that a call has, and each value in it
};

}  // namespace lathe::grammar
