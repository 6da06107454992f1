#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"

namespace lathe {

// A chat in the form that templates expect. Every message has a standard role, and text as its content; only
// a tool's result may be other JSON. Thoughts are under "reasoning_content", and calls' arguments are
// objects.
struct Conversation {
  Json messages = Json::array();
  Json tools;                  // an array, or null
  Json template_kwargs;        // an object, or null
  std::vector<float> weights;  // in the loss, by message; 0 for all that is only context
  std::string input;  // what the last user turn ends with, after a blank line; a prompt style places it
  std::set<std::string> losses;  // a sentence for each thing that reading it left out

  void add(std::string_view role, std::string content, bool train = true);
  // Takes messages in OpenAI's or ShareGPT's spelling, after any tools are set. `name` is for errors.
  void add_all(const Json& list, std::string_view name, bool train = true);
  // Takes a list, a list in a string, or null.
  void set_tools(const Json& list);
  // Puts it first, unless it is empty or the chat has its own.
  void set_default_system(const std::string& system);
  // Keeps the first `count` messages.
  void truncate(size_t count);

  // The indices of the messages that are trained.
  std::vector<size_t> trained() const;
};

// A list of messages, or a single one.
bool is_message_list(const Json& value);

// As text, which for a tool's result may be JSON.
std::string content_of(const Json& message);

// The same, followed by each of its tool calls as a line of JSON.
std::string content_with_calls(const Json& message);

}  // namespace lathe
