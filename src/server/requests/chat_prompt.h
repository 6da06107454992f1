#pragma once

#include <optional>
#include <string>
#include <vector>

#include "chat/text_format.h"
#include "server/requests/parameters.h"

namespace lathe::server {

// What decides the prompt of a chat. Its JSON keeps the digits of numbers, as training reads them from a
// file.
struct ChatPrompt {
  Json messages, tools;
  Json template_kwargs;
  std::string parameter = "messages";  // that the messages come from
  bool add_generation_prompt = true, continues = false;

  // Reads chat_template_kwargs, add_generation_prompt and continue_final_message. `written` is the body.
  void read_options(Parameters& parameters, const Json& written);
  // Through the variables that the template has for it, unless chat_template_kwargs sets them.
  void set_reasoning_effort(const std::optional<std::string>& effort, const TextFormat& format);

  // Throws ApiError.
  std::vector<TokenId> encode(const Parameters& parameters, const TextFormat& format) const;
};

// With messages and tools as /v1/chat/completions takes them.
ChatPrompt read_chat_prompt(Parameters& parameters, const std::string& body);

}  // namespace lathe::server
