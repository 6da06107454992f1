#pragma once

#include <memory>
#include <optional>
#include <string>

#include "chat/template.h"
#include "text/tokenizer/tokenizer.h"

namespace lathe {

// What turns text into a model's ids. Training and sampling share it, so that they agree on prompts.
struct TextFormat {
  std::shared_ptr<const Tokenizer> tokenizer;
  std::optional<ChatTemplate> chat;
  std::optional<TokenId> end_of_text;  // ends each example that no chat template ends
  std::string system = {};             // the system message of every chat or pair that has none
};

}  // namespace lathe
