#include "generate/constraint/grammar/texts.h"

#include <algorithm>

#include "core/ascii.h"
#include "core/error.h"
#include "core/json.h"
#include "text/utf8.h"

namespace lathe::grammar {
namespace {

// The rest of a JSON string, with its closing quote. A rule that ends in itself is XGrammar's fastest kind.
std::string rest_of_json_string(Ebnf& ebnf, const TextForm& form, bool may_be_empty) {
  const std::string hex = "[0-9a-fA-F]", plain = class_of(~form.reserved(), true);
  const std::string escape =
      ebnf.rule(fmt::format(R"(["\\/bfnrt] | "u" [0-9a-ce-fA-CE-F] {0} {0} {0} | "u" [dD] [0-7] {0} {0} | )"
                            R"("u" [dD] [89abAB] {0} {0} "\\u" [dD] [c-fC-F] {0} {0})",
                            hex));
  const std::string first = fmt::format(R"({0} string_rest | "\\" {1} string_rest)", plain, escape);
  if (ebnf.is_new("string_rest")) ebnf.define("string_rest", R"("\"" | )" + first, R"([,:}\])])");
  return may_be_empty ? "string_rest" : ebnf.rule(first);
}

}  // namespace

std::string TextForm::spelling_of(std::string_view text) const {
  if (kind != Kind::json) return std::string(text);
  const std::string quoted = to_line(text);
  return quoted.substr(1, quoted.size() - 2);
}

Characters TextForm::reserved() const {
  if (kind == Kind::json) return Characters(0, 0x1f) | Characters::of(U"\"\\");
  if (trimmed(closing).empty()) return {};
  return Characters::of(
      std::u32string{character_at(closing, 0).code, character_at(trimmed(closing), 0).code});
}

std::string write_literal_text(Ebnf& ebnf, const TextForm& form, std::string_view text) {
  if (find_invalid_utf8(text)) fail_input("a text is not valid UTF-8.");
  return ebnf.literal(form.opening + form.spelling_of(text) + form.closing);
}

std::string write_any_text(Ebnf& ebnf, const TextForm& form, Counts length) {
  using enum TextForm::Kind;
  if (form.kind == json && length.least <= 1 && length.most == kUnbounded)
    return sequence({ebnf.literal(form.opening), rest_of_json_string(ebnf, form, length.least == 0)});
  if (form.kind == delimited && length.least == 0 && length.most == kUnbounded) {
    return sequence(
        {ebnf.literal(form.opening), ebnf.text_without(trimmed(form.closing)), ebnf.literal(form.closing)});
  }
  if (form.kind != name) return write_regex(ebnf, form, {{RegexItem{~Characters(), {}, length}}});
  Regex identifier = parse_regex("\\w+", Anchoring::whole);
  identifier[0][0].counts = {std::max<int64_t>(length.least, 1), std::max<int64_t>(length.most, 1)};
  return write_regex(ebnf, form, identifier);
}

}  // namespace lathe::grammar
