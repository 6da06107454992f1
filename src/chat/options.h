#pragma once

#include <string>

#include "chat/text_format.h"
#include "core/options/fields.h"

namespace lathe {

// What the user adds to every chat, in training and in sampling alike.
struct ChatOptions {
  std::string system;
  std::string template_kwargs;  // a JSON object
};

void add_chat_fields(Fields& fields, ChatOptions& options);

// Call it once the template is final.
void apply_chat_options(TextFormat& format, const ChatOptions& options);

}  // namespace lathe
