#pragma once

#include <optional>
#include <string>

#include "core/json.h"

namespace lathe {

struct StandardMessage {
  Json message;                 // see Conversation
  std::optional<float> weight;  // if it has a mark
};

// Takes OpenAI's, Anthropic's or ShareGPT's spelling. `tools` is standard.
StandardMessage standard_message(const Json& written, const Json& tools);

// Whether a key of a standard message is one that Lathe itself understands.
bool is_standard_key(std::string_view key);
// What to say of any other key, if nothing reads it.
std::string unread_key_warning(std::string_view key);

}  // namespace lathe
