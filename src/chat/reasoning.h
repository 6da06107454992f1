#pragma once

#include <optional>
#include <string>
#include <string_view>

// Reasoning that is written into a message's text, between <think> and </think>.
namespace lathe {

constexpr std::string_view kThinkOpen = "<think>", kThinkClose = "</think>";

struct ReasonedText {
  std::string_view thought;  // without the white space around it
  std::string_view answer;
  std::string_view block;  // from the thought's first character up to the answer
};

// Empty unless the text starts with a thought. If `is_open`, the prompt has opened it, and the text need not.
std::optional<ReasonedText> split_reasoning(std::string_view text, bool is_open = false);

// What a sampled text says after its thought, if it has one.
std::string without_reasoning(std::string_view text);

std::string with_reasoning(std::string_view thought, std::string_view answer);

// Whether a prompt ends inside a thought, as DeepSeek-R1's does.
bool opens_reasoning(std::string_view prompt);

}  // namespace lathe
