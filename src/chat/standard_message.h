#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/json.h"

namespace lathe {

struct StandardMessage {
  Json message;                     // see Conversation
  std::optional<float> weight;      // if it has a mark
  std::vector<std::string> losses;  // a sentence for each thing that was left out
};

// Takes OpenAI's, Anthropic's or ShareGPT's spelling. `tools` is standard.
StandardMessage standard_message(const Json& written, const Json& tools);

// Puts a thought before any other that an assistant's standard message has, unless that is the same.
void add_thought(Json& message, std::string thought);

// Whether a key of a standard message is one that Lathe itself understands.
bool is_standard_key(std::string_view key);
// What to say of any other key, if nothing reads it.
std::string unread_key_warning(std::string_view key);

}  // namespace lathe
