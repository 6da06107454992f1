#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "generate/constraint/grammar/characters.h"
#include "generate/constraint/grammar/regex.h"
#include "text/schema/validator.h"

namespace lathe::grammar {

// A grammar in XGrammar's EBNF, as it is being written. An expression is a sequence, so two may be joined
// with a space, and the empty string matches the empty text.
class Ebnf {
 public:
  // The name of a rule with this body. `lookahead` is a class that holds every character that can follow it.
  std::string rule(const std::string& body, std::string_view lookahead = "");
  // For a rule that refers to itself.
  std::string new_name();
  void define(const std::string& name, const std::string& body, std::string_view lookahead = "");

  // True only the first time that it is asked about `part`.
  bool is_new(const std::string& part) { return known_.insert(part).second; }

  // One of several expressions, of which there is at least one.
  std::string choice(const std::vector<std::string>& options);
  std::string repeat(const std::string& expression, Counts counts);
  std::string literal(std::string_view text);
  // Any text without `marker`.
  std::string text_without(std::string_view marker);

  // Compiling takes time for each position in the grammar, and more for one that many tokens can pass. This
  // counts in units of four bytes of a literal, and throws InputError once compiling would take many seconds.
  void spend(double positions);

  std::string text(const std::string& root) const;

  schema::Budget validation;  // for the listed values of all the schemas in this grammar

 private:
  std::string text_;
  std::map<std::string, std::string> names_;  // by body
  std::set<std::string> known_;
  int64_t count_ = 0;
  double spent_ = 0;
};

// A class, such as [a-z], or as [^...] if `as_negation`.
std::string class_of(const Characters& set, bool as_negation = false);

// Joins expressions into the body of a rule that matches any of them.
std::string alternatives(const std::vector<std::string>& options);
// Joins expressions into a sequence.
std::string sequence(std::initializer_list<std::string_view> parts);

}  // namespace lathe::grammar
