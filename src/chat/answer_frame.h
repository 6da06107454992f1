#pragma once

#include <string>
#include <string_view>

#include "chat/messages.h"

namespace lathe {

// What a template writes around an answer.
struct AnswerFrame {
  // Learns it from a short made-up chat. What the template will not show stays empty.
  static AnswerFrame probe(const RenderChat& render, const std::string& eos_token);

  std::string header;    // the generation prompt
  std::string closing;   // ends the turn
  std::string trailer;   // what follows that in the last turn
  bool is_late = false;  // the template leaves the last answer open, and closes it once another turn follows
};

size_t common_prefix(std::string_view a, std::string_view b);

// The same, but it never ends inside a character of `expected`, or inside a marker such as <|im_end|>.
size_t agreement(std::string_view expected, std::string_view text);

}  // namespace lathe
