#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "generate/constraint/grammar/ebnf.h"
#include "generate/constraint/grammar/regex.h"

// Expressions for texts, each with whatever opens and closes it.
namespace lathe::grammar {

struct TextForm {
  enum class Kind : uint8_t {
    plain,      // a whole answer
    json,       // with escapes
    delimited,  // as it is, so it cannot hold what closes it
    name,       // the same, and an identifier unless something else is asked for
  };

  std::string spelling_of(std::string_view text) const;
  // The characters that cannot stand for themselves.
  Characters reserved() const;

  Kind kind = Kind::plain;
  std::string opening, closing;
};

std::string write_literal_text(Ebnf& ebnf, const TextForm& form, std::string_view text);

// Of such a length in characters.
std::string write_any_text(Ebnf& ebnf, const TextForm& form, Counts length);

std::string write_regex(Ebnf& ebnf, const TextForm& form, const Regex& regex);

// For a schema's "format". Nothing for one that is not known.
std::optional<std::string> regex_of_format(std::string_view format);

}  // namespace lathe::grammar
