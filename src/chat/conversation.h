#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"

namespace lathe {

// A chat in the form that templates expect: every message has a standard role and text as its content, and
// the arguments of tool calls are objects.
struct Conversation {
  Json messages = Json::array();
  Json tools;                 // an array, or null
  std::vector<bool> trained;  // for each assistant message
  std::string input;  // what the last user turn ends with, after a blank line; a prompt style places it

  void add(std::string_view role, const std::string& content, bool train = true);
  // Takes messages in OpenAI's or ShareGPT's spelling. `name` is where they came from, for errors.
  void add_all(const Json& list, std::string_view name, bool train = true);
  // Takes a list, a list in a string, or null.
  void set_tools(const Json& list);
};

bool is_message_list(const Json& value);

// A message's content, followed by each of its tool calls as a line of JSON.
std::string content_with_calls(const Json& message);

}  // namespace lathe
