#include "chat/conversation.h"

#include <algorithm>

#include "chat/marks.h"
#include "chat/messages.h"
#include "chat/standard_message.h"
#include "chat/tools.h"
#include "core/ascii.h"
#include "core/error.h"
#include "formats/fields.h"
#include "formats/python_literal.h"

namespace lathe {
namespace {

// OpenAI's Responses API lists thoughts, calls and their results between the messages, with a type and no
// role.
Json with_items_as_messages(const Json& items) {
  Json messages = Json::array();
  bool is_open = false;  // the last message is the assistant's, and made of such items
  const auto answer = [&]() -> Json& {
    if (!std::exchange(is_open, true)) messages.push_back({{"role", "assistant"}});
    return messages.back();
  };
  for (const Json& item : items) {
    const Json* role = find_any(item, {"role", "from"});
    const Json* type = role ? nullptr : find_any(item, {"type"});
    if (type && *type == "function_call") {
      Json call = item;
      if (call.contains("call_id")) call.erase("id");  // which names the item, and not the call
      for (const auto& [key, value] : item.items()) {
        if (value.is_null() || !weight_by_mark(key, value)) continue;
        answer()[key] = value;
        call.erase(key);
      }
      answer()["tool_calls"].push_back(std::move(call));
    } else if (type && *type == "reasoning") {
      const Json* parts = find_any(item, {"content"});
      if (!parts || parts->empty()) parts = &require_field(item, "summary");
      for (const Json& part : *parts)
        answer()["content"].push_back({{"type", "reasoning"}, {"text", require_field(part, "text")}});
    } else if (is_open && role && *role == "assistant" && !messages.back().contains("tool_calls")) {
      const Json thoughts = messages.back()["content"];
      const Json& said = require_field(item, "content");
      messages.back() = item;
      Json& content = messages.back()["content"] = thoughts;
      for (const Json& part : said.is_array() ? said : Json::array({said})) content.push_back(part);
      is_open = false;
    } else {
      is_open = false;
      const bool is_result = type && *type == "function_call_output";
      messages.push_back(!is_result ? item
                                    : Json{{"role", "tool"},
                                           {"content", require_field(item, "output")},
                                           {"tool_call_id", item.value("call_id", Json())}});
    }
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
  if (const Json* role = value.is_object() ? find_any(value, {"role", "from"}) : nullptr)
    return role->is_array() ? transposed(value, name) : Json::array({value});
  const auto lacks_role = [](const Json& item) { return !find_any(item, {"role", "from"}); };
  return value.is_array() && std::any_of(value.begin(), value.end(), lacks_role)
             ? with_items_as_messages(value)
             : Json();
}

}  // namespace

void Conversation::add(std::string_view role, std::string content, bool train) {
  messages.push_back({{"role", role}});
  messages.back()["content"] = std::move(content);
  weights.push_back(role == "assistant" && train ? 1 : 0);
}

void Conversation::set_default_system(const std::string& system) {
  if (system.empty() || (!messages.empty() && messages.front()["role"] == "system")) return;
  messages.insert(messages.begin(), Json{{"role", "system"}, {"content", system}});
  weights.insert(weights.begin(), 0);
}

void Conversation::truncate(size_t count) {
  messages.erase(messages.begin() + static_cast<ptrdiff_t>(count), messages.end());
  weights.resize(count);
}

std::vector<size_t> Conversation::trained() const {
  std::vector<size_t> indices;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (weights[i] > 0) indices.push_back(i);
  }
  return indices;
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
      StandardMessage read = standard_message(written[i], tools);
      weights.push_back(train && read.message["role"] == "assistant" ? read.weight.value_or(1) : 0);
      messages.push_back(std::move(read.message));
      losses.insert(read.losses.begin(), read.losses.end());
    } catch (const InputError& error) {
      fail_input("{}.{}: {}", name, i, error.what());
    }
  }
}

void Conversation::set_tools(const Json& list) { tools = standard_tools(list); }

bool is_message_list(const Json& value) {
  const Json& first = value.is_array() && !value.empty() ? value.front() : value;
  const auto has = [&](const char* key) { return find_field(first, key) != nullptr; };
  return first.is_object() && find_any(first, {"role", "from"}) &&
         (has("content") || has("value") || has("tool_calls") || has("function_call") || has("refusal"));
}

std::string content_of(const Json& message) {
  const Json& content = message["content"];
  return content.is_string() ? content.get<std::string>() : to_json_text(content);
}

std::string content_with_calls(const Json& message) {
  std::string text = content_of(message);
  if (!message.contains("tool_calls")) return text;
  for (const Json& call : message["tool_calls"])
    text += (text.empty() ? "" : "\n") + to_line(call["function"]);
  return text;
}

}  // namespace lathe
