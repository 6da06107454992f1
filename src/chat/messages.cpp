#include "chat/messages.h"

#include <algorithm>
#include <exception>

#include "core/error.h"
#include "core/json.h"
#include "core/json_numbers.h"
#include "text/jinja/print.h"

namespace lathe {
namespace {

using jinja::List;
using jinja::Value;

template <class Change>
Value with_arguments(const Value& message, const Change& change) {
  List calls = tool_calls_of(message);
  for (Value& call : calls) {
    const Value function = function_of(call);
    const Value arguments = function.get("arguments");
    if (arguments.is_defined()) call = with_function(call, function.with("arguments", change(arguments)));
  }
  return calls.empty() ? message : message.with("tool_calls", Value(std::move(calls)));
}

// No null fields, and reasoning under both of its usual names.
// Arguments become an object, because most templates would encode a string a second time.
Value prepare_message(const Json& json, size_t number) {
  if (!json.is_object() || !json.contains("role") || !json["role"].is_string())
    fail_input("message {} is not an object with a \"role\"", number);
  Value reasoning;
  for (const char* key : {"reasoning", "thinking", "reasoning_content"}) {
    if (json.contains(key) && !json[key].is_null()) reasoning = to_value(json[key]);
  }
  jinja::DictBuilder fields;
  if (reasoning.is_defined()) fields.set("thinking", reasoning);
  for (const auto& [key, field] : json.items()) {
    if (!field.is_null()) fields.set(key, to_value(field));
  }
  if (reasoning.is_defined()) fields.set("reasoning_content", reasoning);
  const Value message = fields.build();
  for (const Value& call : tool_calls_of(message)) {
    if (!call.is_dict()) fail_input("message {} has a tool call that is not an object", number);
  }
  return with_arguments(message, [&](const Value& arguments) {
    if (!arguments.is_string()) return arguments;
    if (!arguments.is_true()) return Value::dict({}, {});
    return to_value(
        parse_json(arguments.string(), fmt::format("the tool-call arguments of message {}", number)));
  });
}

// Templates disagree on how a message says that it has no content, and a few take arguments only as text.
List restated(List messages, const Value& no_content, bool arguments_as_text) {
  for (Value& message : messages) {
    const Value content = message.get("content");
    const bool only_calls = content == "" && no_content.is_defined() && !tool_calls_of(message).empty();
    if (!content.is_defined() || only_calls) message = message.with("content", no_content);
    if (arguments_as_text)
      message = with_arguments(message, [](const Value& arguments) { return jinja::to_json(arguments); });
  }
  return messages;
}

}  // namespace

Value to_value(const Json& json) {
  if (json.is_boolean()) return json.get<bool>();
  if (kept_digits(json) || (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX))
    return Value::written_number(number_in(json).value_or(0), to_line(json));
  if (json.is_number_float()) return json.get<double>();
  if (json.is_number()) return json.get<int64_t>();
  if (json.is_string()) return json.get<std::string>();
  if (!json.is_structured()) return nullptr;
  List keys;
  List values;
  for (auto entry = json.begin(); entry != json.end(); ++entry) {
    if (json.is_object()) keys.emplace_back(entry.key());
    values.push_back(to_value(*entry));
  }
  return json.is_object() ? Value::dict(std::move(keys), std::move(values)) : Value(std::move(values));
}

std::string to_json_text(const Json& json) { return jinja::to_json(to_value(json)); }

List prepare_messages(const Json& messages) {
  if (!messages.is_array() || messages.empty()) fail_input("a chat must be an array of at least one message");
  List prepared;
  for (const Json& message : messages) prepared.push_back(prepare_message(message, prepared.size() + 1));
  return prepared;
}

std::string render_in_any_form(const RenderChat& render, const List& messages, bool add_generation_prompt) {
  std::exception_ptr first_fault;
  std::vector<List> tried;
  for (const Value& no_content : {Value(), Value(nullptr), Value("")}) {
    for (const bool arguments_as_text : {false, true}) {
      List form = restated(messages, no_content, arguments_as_text);
      if (std::find(tried.begin(), tried.end(), form) != tried.end()) continue;
      try {
        return render(form, add_generation_prompt);
      } catch (const InputError&) {
        if (!first_fault) first_fault = std::current_exception();
        tried.push_back(std::move(form));
      }
    }
  }
  std::rethrow_exception(first_fault);
}

Value function_of(const Value& call) { return call.get("function").is_dict() ? call.get("function") : call; }

Value with_function(const Value& call, const Value& function) {
  return call.get("function").is_dict() ? call.with("function", function) : function;
}

List tool_calls_of(const Value& message) {
  const Value calls = message.get("tool_calls");
  return calls.is_list() ? calls.list() : List();
}

Value with_thought(const Value& message, const Value& thought) {
  return message.with("reasoning_content", thought).with("reasoning", thought).with("thinking", thought);
}

}  // namespace lathe
