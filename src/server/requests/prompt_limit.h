#pragma once

#include <string>

#include "chat/text_format.h"
#include "server/api_error.h"

namespace lathe::server {

struct PromptLimit {
  int64_t tokens = 0;
  std::string parameter;  // that the prompt comes from

  // `count` says how many tokens the prompt takes.
  ApiError exceeded(const std::string& count) const;
};

// The same format, whose tokenizer throws ApiError for a text far past the limit, having read only its start.
// Tokenizing takes some fifty times a text's memory.
TextFormat with_limit(TextFormat format, PromptLimit limit);

}  // namespace lathe::server
