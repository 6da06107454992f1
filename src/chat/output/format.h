#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "chat/output/call_format.h"
#include "chat/reasoning.h"
#include "chat/text_format.h"

namespace lathe {

// How a model sets its reasoning and its tool calls apart from its answer. It is learnt from what training
// writes for made-up messages, so a model is read in the way that it was tuned.
struct OutputFormat {
  // Remembers the last few. Any thread may call it.
  static std::shared_ptr<const OutputFormat> of(const TextFormat& text);

  // Whether a prompt ends inside a thought, or right after one.
  bool opens_thought(std::string_view prompt) const;
  bool closes_thought(std::string_view prompt) const;

  // Those of marker_tokens that can occur in an answer with, or without, tools.
  std::vector<TokenId> markers(const Tokenizer& tokenizer, bool has_tools) const;

  bool has_thoughts = false;  // the template knows of them
  std::string thought_opening{kThinkOpen}, thought_closing{kThinkClose};
  std::string content_opening;  // gpt-oss marks the answer itself too
  // The template's own spelling, then others that such models use. Empty if its calls cannot be read.
  // Every trigger ends with that of the last.
  std::vector<CallFormat> calls;
  std::vector<TokenId> marker_tokens;  // the special tokens in all of these texts
};

}  // namespace lathe
