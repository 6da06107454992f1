#include "generate/constraint/grammar/notation.h"

#include "core/json.h"

namespace lathe::grammar {

Notations::Notations(Ebnf& ebnf, const CallFormat* calls) {
  constexpr TextForm::Kind kName = TextForm::Kind::name, kDelimited = TextForm::Kind::delimited;
  // Free white space would let a model pad for ever. Without the lookahead, every token that starts with a
  // space would be tried at run time.
  const std::string space = ebnf.rule(R"("" | " ")", R"(["\-0-9\[{tfn])");
  json = {.string = {TextForm::Kind::json, "\"", "\""}, .key = {TextForm::Kind::json, "\"", "\""}};
  json.after_key = "\":\" " + space;
  json.comma = "\",\" " + space;
  argument = arguments = json;
  switch (calls ? calls->syntax : ArgumentSyntax::json) {
    case ArgumentSyntax::json: break;
    case ArgumentSyntax::tagged:
      arguments = {
          .key = {kName, calls->before_key, calls->after_key}, .object_opening = "", .object_closing = ""};
      argument = {.string = {kDelimited, "", calls->after_value}, .after_json = calls->after_value};
      break;
    case ArgumentSyntax::unquoted:
      argument = {
          .string = {kDelimited, calls->quote, calls->quote}, .key = {kName, "", ":"}, .comma = "\",\""};
      argument.sorts_keys = true;  // as the template does
      arguments = argument;
      break;
    case ArgumentSyntax::python:
      arguments = {.key = {kName, "", "="}, .object_opening = "", .object_closing = "", .comma = "\", \""};
      break;
  }
  arguments.members = &argument;
}

std::string Notations::write_constant(Ebnf& ebnf, const Json& value, const Notation& notation) const {
  if (value.is_string())
    return write_literal_text(ebnf, notation.string, value.get_ref<const std::string&>());
  if (!notation.after_json.empty())
    return sequence({write_constant(ebnf, value, json), ebnf.literal(notation.after_json)});
  if (!value.is_structured()) return ebnf.literal(to_line(value));
  std::string text = ebnf.literal(value.is_array() ? "[" : notation.object_opening);
  for (auto item = value.begin(); item != value.end(); ++item) {
    if (item != value.begin()) text += " " + notation.comma;
    if (value.is_object())
      text += " " + sequence({write_literal_text(ebnf, notation.key, item.key()), notation.after_key});
    text += " " + write_constant(ebnf, *item, notation.of_members());
  }
  return sequence({text, ebnf.literal(value.is_array() ? "]" : notation.object_closing)});
}

}  // namespace lathe::grammar
