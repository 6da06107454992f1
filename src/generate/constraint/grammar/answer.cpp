#include "generate/constraint/grammar/answer.h"

#include "chat/output/tool_use.h"
#include "core/ascii.h"
#include "core/error.h"
#include "generate/constraint/grammar/schema_writer.h"

namespace lathe::grammar {
namespace {

constexpr size_t kLongestSchema = 1 << 20;

std::string write_format(Ebnf& ebnf, const Notations& notations, const ConstraintOptions& o) {
  if (!o.json_schema.empty() + o.json_object + o.regex.has_value() + !o.choices.empty() > 1)
    fail_input("give only one of a JSON schema, a JSON object, a regular expression and choices.");
  if (o.regex) {
    Regex regex;
    try {
      regex = parse_regex(*o.regex, Anchoring::whole);
    } catch (const InputError& error) {
      fail_input("cannot use the regular expression: {}.", error.what());
    }
    return write_regex(ebnf, {.closing = std::string(1, kTerminator)}, regex);
  }
  if (!o.choices.empty()) {
    std::vector<std::string> options;
    options.reserve(o.choices.size());
    for (const std::string& choice : o.choices) options.push_back(write_literal_text(ebnf, {}, choice));
    return ebnf.choice(options);
  }
  const std::string origin = "the JSON schema";
  if (o.json_schema.size() > kLongestSchema)
    fail_input("{} is too large: it has over 1 MiB. Shorten it.", origin);
  const schema::Document document(parse_json(o.json_object ? R"({"type":"object"})" : o.json_schema, origin),
                                  origin);
  return SchemaWriter(ebnf, notations, document, true).write_json();
}

class CallWriter {
 public:
  // The spellings share their syntax of arguments.
  CallWriter(Ebnf& ebnf, const Notations& notations, const std::vector<CallFormat>& spellings,
             const ToolUse& use)
      : ebnf_(ebnf), spellings_(spellings), use_(use) {
    const schema::Document anything(Json::object(), "");
    for (const Tool& tool : use.tools) {
      const schema::Document& parameters = tool.parameters ? *tool.parameters : anything;
      arguments_.push_back(SchemaWriter(ebnf, notations, parameters, tool.is_strict).write_arguments());
    }
  }

  std::string calls() {
    std::vector<std::string> options;
    options.reserve(spellings_.size());
    for (const CallFormat& format : spellings_)
      options.push_back(calls_after(format.opening + format.before_name, format));
    return sequence({R"([ \n]?)", ebnf_.choice(options)});  // some templates put white space first
  }

  // Any text, in which whatever the parser would take for the start of calls must go on as calls.
  std::string text_or_calls() {
    std::vector<std::string> options;
    for (const CallFormat& format : spellings_) {
      const std::string start = (format.is_bare() ? "\n" : format.opening) + format.before_name;
      options.push_back(calls_after(start.substr(format.trigger.size()), format));
    }
    const CallFormat& last = spellings_.back();
    const std::string rest = ebnf_.rule(alternatives(options));
    const std::string text = ebnf_.rule(
        fmt::format("TagDispatch(({}, {}), loop_after_dispatch=false)", ebnf_.literal(last.trigger), rest));
    return last.is_bare() ? ebnf_.choice({calls(), sequence({R"([^{ \t\r\n])", text})}) : text;
  }

 private:
  std::string calls_after(const std::string& start, const CallFormat& format) {
    std::vector<std::string> options;
    for (size_t i = 0; i < use_.tools.size(); ++i) {
      const std::string& name = use_.tools[i].name;
      const std::string spelt = format.is_object() ? TextForm{TextForm::Kind::json}.spelling_of(name) : name;
      options.push_back(sequence({ebnf_.literal(spelt), fixed(format.after_name), arguments_[i]}));
    }
    const std::string call = ebnf_.rule(alternatives(options));
    const std::string next =
        sequence({fixed(format.after_arguments + format.between + format.before_name), call});
    return sequence({fixed(start), call, use_.parallel && format.allows_several ? ebnf_.repeat(next, {}) : "",
                     fixed(format.after_arguments + format.closing)});
  }

  std::string fixed(std::string_view text) {
    const size_t id = text.find(kCallIdPlace);
    if (id == text.npos) return ebnf_.literal(text);
    return sequence({ebnf_.literal(text.substr(0, id)), "[a-zA-Z0-9]{9}", fixed(text.substr(id + 1))});
  }

  Ebnf& ebnf_;
  const std::vector<CallFormat>& spellings_;
  const ToolUse& use_;
  std::vector<std::string> arguments_;  // by tool
};

std::string write_answer(Ebnf& ebnf, const ConstraintOptions& options, const OutputFormat& format,
                         bool is_turn) {
  const ToolUse* use =
      options.tools && options.tools->choice != ToolChoice::none ? options.tools.get() : nullptr;
  if (use && format.calls.empty()) {
    fail_input(
        "cannot tell how this model's template writes tool calls, so they cannot be enforced. Leave out "
        "tool_choice, strict, parallel_tool_calls and response_format.");
  }
  const Notations notations(ebnf, use ? &format.calls.front() : nullptr);
  std::string content;
  if (options.has_format())
    content = sequence(
        {ebnf.literal(is_turn ? format.content_opening : ""), write_format(ebnf, notations, options)});
  if (!use) return content;
  CallWriter writer(ebnf, notations, format.calls, *use);
  if (use->choice == ToolChoice::required) return writer.calls();
  return options.has_format() ? ebnf.choice({writer.calls(), content}) : writer.text_or_calls();
}

}  // namespace

std::string write_answer_grammar(const ConstraintOptions& options, const OutputFormat& format,
                                 AnswerStart start) {
  Ebnf ebnf;
  const std::string answer = write_answer(ebnf, options, format, start.is_turn);
  std::string thought;
  if (start.thought != Thought::none) {
    thought = sequence({ebnf.text_without(format.thought_closing), ebnf.literal(format.thought_closing),
                        ebnf.repeat(ebnf.literal("\n"), {0, 2})});
  }
  if (start.thought == Thought::optional)
    thought = ebnf.choice({"", sequence({ebnf.literal(format.thought_opening), thought})});
  return ebnf.text(sequence({start.has_space ? "\" \"" : "", thought, answer}));
}

}  // namespace lathe::grammar
