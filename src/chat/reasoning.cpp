#include "chat/reasoning.h"

#include <fmt/format.h>

#include "core/ascii.h"
#include "text/utf8.h"

namespace lathe {

std::optional<ReasonedText> split_reasoning(std::string_view text, bool is_open) {
  text = trim_start(text, is_white_space);
  if (text.starts_with(kThinkOpen)) {
    text = trim_start(text.substr(kThinkOpen.size()), is_white_space);
  } else if (!is_open) {
    return {};
  }
  const size_t close = text.find(kThinkClose);
  if (close == text.npos) return {};
  const std::string_view answer = trim_start(text.substr(close + kThinkClose.size()), is_white_space);
  return ReasonedText{trimmed(text.substr(0, close)), answer, text.substr(0, text.size() - answer.size())};
}

std::string without_reasoning(std::string_view text) {
  const auto parts = split_reasoning(text, true);
  return std::string(parts ? parts->answer : text);
}

std::string with_reasoning(std::string_view thought, std::string_view answer) {
  return fmt::format("{}\n{}\n{}\n\n{}", kThinkOpen, trimmed(thought), kThinkClose, answer);
}

bool opens_reasoning(std::string_view prompt) {
  return trim_end(prompt, is_white_space).ends_with(kThinkOpen);
}

}  // namespace lathe
