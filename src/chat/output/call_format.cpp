#include "chat/output/call_format.h"

#include <algorithm>

#include "chat/answer_frame.h"
#include "chat/output/call_reader.h"
#include "core/ascii.h"
#include "core/error.h"
#include "core/json.h"
#include "text/utf8.h"

namespace lathe {
namespace {

// The keys are in order, because some templates sort them. Mistral's want ids of nine characters.
constexpr std::string_view kProbeNames[] = {"Zq7first", "Zq7second"},
                           kProbeIds[] = {"Zq7id1234", "Zq7id5678"};
constexpr std::string_view kProbeKeys[] = {"Zq7keyA", "Zq7keyB"}, kProbeValues[] = {"Zq7valueA", "Zq7valueB"};

using WriteCalls = std::function<std::string(const Json&)>;

Json probe_arguments(const Json& first, const Json& second) {
  return Json::object({{kProbeKeys[0], first}, {kProbeKeys[1], second}});
}

std::string without_spaces(std::string text) {
  std::erase_if(text, [](char c) { return c == ' ' || c == '\n'; });
  return text;
}

// Takes a text apart at landmarks, from left to right.
class Landmarks {
 public:
  explicit Landmarks(std::string text) : text_(std::move(text)) {
    for (const std::string_view id : kProbeIds) text_ = replace_all(text_, id, {&kCallIdPlace, 1});
  }

  // The text up to `mark`, which is passed too.
  std::string until(std::string_view mark) {
    const size_t begin = at_, end = text_.find(mark, at_);
    if (end == text_.npos) fail_input("the template leaves out {}", mark);
    at_ = end + mark.size();
    return text_.substr(begin, end - begin);
  }
  std::string rest() const { return text_.substr(at_); }

 private:
  std::string text_;
  size_t at_ = 0;
};

// A call with no arguments shows where the name's part ends and the closing begins.
void learn_tags(CallFormat& format, const std::string& to_key, const std::string& to_next_key,
                const WriteCalls& write) {
  Landmarks empty(write(Json::array({probe_call(0, Json::object())})));
  empty.until(kProbeNames[0]);
  size_t shared = common_prefix(to_key, empty.rest());
  if (const size_t last = to_key.substr(0, shared).find_last_of("<>");
      last != to_key.npos && to_key[last] == '<')
    shared = last;
  format.syntax = ArgumentSyntax::tagged;
  format.after_name = to_key.substr(0, shared);
  format.before_key = to_key.substr(shared);
  if (!to_next_key.ends_with(format.before_key)) fail_input("the arguments have no fixed tags");
  format.after_value = to_next_key.substr(0, to_next_key.size() - format.before_key.size());
  for (const std::string* tag : {&format.before_key, &format.after_key, &format.after_value}) {
    if (trimmed(*tag).empty()) fail_input("the arguments have no fixed tags");
  }
}

// Reads from the name to the last value, and returns the text that ends the arguments.
std::string learn_arguments(CallFormat& format, Landmarks& call, const WriteCalls& write) {
  const std::string to_key = call.until(kProbeKeys[0]), to_value = call.until(kProbeValues[0]);
  const std::string to_next_key = call.until(kProbeKeys[1]);
  call.until(kProbeValues[1]);
  if (without_spaces(to_value) == R"(":")") {
    format.after_name = to_key.substr(0, to_key.rfind('{'));
    return "}";
  }
  if (to_key == "(" && is_one_of(to_value, {"=\"", "='"})) {
    format.syntax = ArgumentSyntax::python;
    format.after_name = to_key;
    return to_value.substr(1);
  }
  if (to_key == "{" && to_value.starts_with(':') && !trimmed(to_value.substr(1)).empty()) {
    format.syntax = ArgumentSyntax::unquoted;
    format.quote = to_value.substr(1);
    return format.quote + "}";
  }
  format.after_key = to_value;
  learn_tags(format, to_key, to_next_key, write);
  return format.after_value;
}

// Moves the braces of {"name": ..., "arguments": ...} into the call, so that it can be read as JSON.
void recognise_object(CallFormat& format) {
  const size_t brace = format.opening.find('{'), end = format.closing.find('}');
  if (format.syntax != ArgumentSyntax::json || brace == std::string::npos || end == std::string::npos) return;
  const std::string before = format.opening.substr(brace), after = format.closing.substr(0, end + 1);
  if (without_spaces(before) != R"({"name":")" ||
      !is_one_of(without_spaces(format.after_name), {R"(","arguments":)", R"(","parameters":)"}))
    return;
  if (format.allows_several) {
    if (!format.between.starts_with(after) || !format.between.ends_with(before)) return;
    format.between =
        format.between.substr(after.size(), format.between.size() - after.size() - before.size());
  }
  format.before_name = before;
  format.after_arguments = after;
  format.opening.resize(brace);
  format.closing.erase(0, end + 1);
}

CallFormat learn_calls(const WriteCalls& write) {
  const Json arguments = probe_arguments(kProbeValues[0], kProbeValues[1]);
  CallFormat format;
  Landmarks one(write(Json::array({probe_call(0, arguments)})));
  const std::string opening = one.until(kProbeNames[0]);
  format.opening = trim_start(opening, is_white_space);
  const std::string arguments_end = learn_arguments(format, one, write);
  one.until(arguments_end);
  format.closing = one.rest();
  try {
    Landmarks two(write(Json::array({probe_call(0, arguments), probe_call(1, arguments)})));
    two.until(kProbeValues[1]);
    two.until(arguments_end);
    format.between = two.until(kProbeNames[1]);
    format.allows_several = true;
  } catch (const InputError&) {
    // Llama 3 takes one call at a time.
  }
  recognise_object(format);
  if (format.is_bare() && !format.is_object()) fail_input("nothing marks a call");
  format.trigger = format.is_bare() ? "\n{\"" : first_marker(trimmed(format.opening));
  return format;
}

bool reads_back(const CallFormat& format, const WriteCalls& write) {
  Json calls = Json::array({probe_call(1, probe_arguments(Json::array({7, "a b"}), "7"))});
  if (format.allows_several) calls.push_back(probe_call(0, Json::object()));
  const std::string text = write(calls);
  const auto read = read_calls(text, format, *ToolUse::read(probe_tools(), nullptr, true));
  return read && std::equal(calls.begin(), calls.end(), read->calls.begin(), read->calls.end(),
                            [](const Json& written, const ToolCall& call) {
                              return written["function"]["name"] == call.name &&
                                     to_line(written["function"]["arguments"]) == call.arguments;
                            });
}

}  // namespace

Json probe_tools() {
  const Json text = {{"type", "string"}, {"description", "Any text"}};
  const Json parameters = {{"type", "object"}, {"properties", Json::object({{kProbeKeys[1], text}})}};
  Json tools = Json::array();
  for (const std::string_view name : kProbeNames) {
    const Json function = {{"name", name}, {"description", "Does nothing"}, {"parameters", parameters}};
    tools.push_back({{"type", "function"}, {"function", function}});
  }
  return tools;
}

Json probe_call(int which, const Json& arguments) {
  const Json function = {{"name", kProbeNames[which]}, {"arguments", arguments}};
  return {{"id", kProbeIds[which]}, {"type", "function"}, {"function", function}};
}

std::string_view first_marker(std::string_view text) {
  if (!text.starts_with('<') && !text.starts_with('[')) return text;
  return text.substr(0, std::min(text.find(text[0] == '<' ? '>' : ']'), text.size()) + 1);
}

std::optional<CallFormat> CallFormat::probe(const WriteCalls& write) {
  try {
    CallFormat format = learn_calls(write);
    return reads_back(format, write) ? std::optional(std::move(format)) : std::nullopt;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

}  // namespace lathe
