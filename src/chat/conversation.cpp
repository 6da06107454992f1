#include "chat/conversation.h"

#include <algorithm>

#include "core/ascii.h"
#include "core/error.h"
#include "formats/fields.h"
#include "formats/python_literal.h"

namespace lathe {
namespace {

// Some writers put JSON inside a string.
Json unwrapped(const Json& value, const char* name) {
  if (!value.is_string()) return value;
  const auto& text = value.get_ref<const std::string&>();
  return trimmed(text).empty() ? Json() : parse_json(text, name);
}

std::string standard_role(const Json& written) {
  std::string role = plain_name(text_of(written, "role"));
  if (is_one_of(role, {"user", "human"})) return "user";
  if (is_one_of(role, {"assistant", "gpt", "chatgpt", "model", "bot", "ai", "bing", "bard"}))
    return "assistant";
  if (is_one_of(role, {"system", "developer"})) return "system";
  if (is_one_of(role, {"tool", "function", "observation", "functionresponse", "ipython"})) return "tool";
  if (role == "functioncall") return role;
  fail_input("the role {} is unknown. Use system, user, assistant or tool.", to_line(written));
}

std::string text_content(const Json& content) {
  if (content.is_object())
    fail_input("the content is an object (with {}). Make it a string.", list_keys(content));
  if (!content.is_array()) return text_of(content, "content");
  std::string text;
  for (const Json& part : content) {
    const Json* piece = part.is_string() ? &part : find_any(part, {"text", "refusal"});
    if (piece == nullptr)
      fail_input("a part of the content has no text (found {}). Only text is supported.", list_keys(part));
    text += text_of(*piece, "text");
  }
  return text;
}

Json standard_call(const Json& written) {
  const Json* nested = find_any(written, {"function"});
  const Json& function = nested ? *nested : written;
  const Json* given = find_any(function, {"arguments", "parameters"});
  Json arguments = given ? unwrapped(*given, "arguments") : Json();
  if (arguments.is_null()) arguments = Json::object();
  if (!arguments.is_object())
    fail_input("a tool call's arguments are of type {}. Make them a JSON object.", arguments.type_name());
  Json call = Json::object();
  if (const Json* id = find_any(written, {"id", "call_id"})) call["id"] = *id;
  call["type"] = "function";
  call["function"] = {{"name", text_of(require_field(function, "name"), "name")}, {"arguments", arguments}};
  return call;
}

Json standard_calls(const Json& written) {
  const Json list = unwrapped(written, "tool_calls");
  Json calls = Json::array();
  for (const Json& call : list.is_object() ? Json::array({list}) : list) calls.push_back(standard_call(call));
  return calls;
}

Json standard_message(const Json& written) {
  if (!written.is_object())
    fail_input("found {}. Write an object with role and content.", written.type_name());
  const Json* role = find_any(written, {"role", "from"});
  const Json* content = find_any(written, {"content", "value", "refusal"});
  const Json* calls = find_any(written, {"tool_calls", "function_call"});
  if (role == nullptr) fail_input("the role is missing or null (found {}). Fill it in.", list_keys(written));

  Json message = {{"role", standard_role(*role)}, {"content", ""}};
  if (message["role"] == "functioncall") {  // ShareGPT keeps a call in place of the content
    message["role"] = "assistant";
    calls = std::exchange(content, nullptr);
  }
  if (content) message["content"] = text_content(*content);
  if (Json list = calls ? standard_calls(*calls) : Json(); !list.empty()) {
    message["tool_calls"] = std::move(list);
  } else if (content == nullptr) {
    fail_input("the content is missing or null (found {}). Fill it in.", list_keys(written));
  }
  // Templates read other keys too, such as reasoning_content.
  for (const auto& [key, value] : written.items()) {
    const std::string plain = plain_name(key);
    if (value.is_null() ||
        is_one_of(plain, {"role", "from", "content", "value", "toolcalls", "functioncall", "weight"}))
      continue;
    message[plain == "toolcallid" ? "tool_call_id" : lower_case(trimmed(key))] = value;
  }
  return message;
}

// OpenAI's Responses API lists calls and their results between the messages, with a type and no role.
Json with_items_as_messages(const Json& items) {
  Json messages = Json::array();
  bool follows_call = false;
  for (const Json& item : items) {
    const Json* type = find_any(item, {"role", "from"}) ? nullptr : find_any(item, {"type"});
    const bool is_call = type && *type == "function_call";
    if (is_call) {
      if (!follows_call) messages.push_back({{"role", "assistant"}});
      Json call = item;
      if (call.contains("call_id")) call.erase("id");  // which names the item, and not the call
      messages.back()["tool_calls"].push_back(std::move(call));
    } else if (type && *type == "function_call_output") {
      messages.push_back({{"role", "tool"},
                          {"content", require_field(item, "output")},
                          {"tool_call_id", item.value("call_id", Json())}});
    } else {
      messages.push_back(item);
    }
    follows_call = is_call;
  }
  return messages;
}

// The datasets library may store a list of objects as an object of lists.
Json transposed(const Json& columns, std::string_view name) {
  Json rows = Json::array();
  for (const auto& [key, column] : columns.items()) {
    if (!column.is_array() || column.size() != columns.front().size())
      fail_input("\"{}\" is an object, but not one of equally long lists. Give a list of messages.", name);
    for (size_t i = 0; i < column.size(); ++i) rows[i][key] = column[i];
  }
  return rows;
}

// Null if it is a list of messages already, or nothing like one.
Json as_message_list(const Json& value, std::string_view name) {
  if (value.is_string() && trimmed(value.get_ref<const std::string&>()).starts_with('['))
    return with_items_as_messages(parse_literal(value.get_ref<const std::string&>(), "messages"));
  if (value.is_object() && find_any(value, {"role", "from"})) return transposed(value, name);
  const auto lacks_role = [](const Json& item) { return !find_any(item, {"role", "from"}); };
  return value.is_array() && std::any_of(value.begin(), value.end(), lacks_role)
             ? with_items_as_messages(value)
             : Json();
}

bool has_weight(const Json& written) {
  const Json* weight = find_any(written, {"weight"});
  if (weight == nullptr) return true;
  const std::string text = text_of(*weight, "weight");
  if (!is_one_of(text, {"0", "0.0", "false", "1", "1.0", "true"}))
    fail_input("the weight is {}. Use 0 or 1.", text);
  return is_one_of(text, {"1", "1.0", "true"});
}

}  // namespace

void Conversation::add(std::string_view role, const std::string& content, bool train) {
  messages.push_back({{"role", role}, {"content", content}});
  if (role == "assistant") trained.push_back(train);
}

void Conversation::add_all(const Json& list, std::string_view name, bool train) {
  const Json parsed = as_message_list(list, name);
  const Json& written = parsed.is_null() ? list : parsed;
  if (!written.is_array() || written.empty()) {
    fail_input("\"{}\" is {}. Give a list of messages, each with role and content.", name,
               written.is_array() ? "empty" : fmt::format("of type {}", written.type_name()));
  }
  for (size_t i = 0; i < written.size(); ++i) {
    try {
      messages.push_back(standard_message(written[i]));
      if (messages.back()["role"] == "assistant") trained.push_back(has_weight(written[i]) && train);
    } catch (const InputError& error) {
      fail_input("{}.{}: {}", name, i, error.what());
    }
  }
}

void Conversation::set_tools(const Json& list) {
  tools = unwrapped(list, "tools");
  if (tools.empty()) tools = nullptr;
  if (!tools.is_null() && !tools.is_array())
    fail_input("\"tools\" is of type {}. Make it a list.", tools.type_name());
}

bool is_message_list(const Json& value) {
  return value.is_array() && !value.empty() && find_any(value.front(), {"role", "from"}) != nullptr;
}

std::string content_with_calls(const Json& message) {
  auto text = message["content"].get<std::string>();
  if (!message.contains("tool_calls")) return text;
  for (const Json& call : message["tool_calls"])
    text += (text.empty() ? "" : "\n") + to_line(call["function"]);
  return text;
}

}  // namespace lathe
