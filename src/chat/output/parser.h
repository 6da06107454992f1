#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "chat/output/call_reader.h"
#include "chat/output/format.h"
#include "chat/output/tool_use.h"

namespace lathe {

struct ParsedOutput {
  bool empty() const { return reasoning.empty() && content.empty() && calls.empty(); }
  ParsedOutput& operator+=(const ParsedOutput& more);
  bool operator==(const ParsedOutput&) const = default;

  std::string reasoning, content;
  std::vector<ToolCall> calls;
};

// Splits an answer into reasoning, content and tool calls while it is sampled. The pieces add up to the same
// result however the text was cut. From the first sign of a call on, the text waits for finish(), so that a
// malformed call can come back as content.
class OutputParser {
 public:
  // `tools` may be null. The end of `prompt` tells whether a thought is open.
  OutputParser(std::shared_ptr<const OutputFormat> format, std::shared_ptr<const ToolUse> tools,
               std::string_view prompt);

  ParsedOutput push(std::string_view chunk);
  ParsedOutput finish();

 private:
  enum class Phase : uint8_t { start, thought_start, thought, after_thought, answer_start, content, calls };

  // Each gives what is certain to `parsed`. They return false to wait for more text.
  bool advance(ParsedOutput& parsed);
  bool pass_opening(std::string_view opening, Phase if_present, Phase if_absent);
  bool pass_all_of(std::string_view characters, Phase next);
  bool read_thought(ParsedOutput& parsed);
  bool read_content(ParsedOutput& parsed);
  void split_calls(ParsedOutput& parsed) const;

  std::shared_ptr<const OutputFormat> format_;
  std::shared_ptr<const ToolUse> tools_;  // null if no calls are looked for
  Phase phase_;
  std::string held_;
  bool has_content_ = false, has_ended_ = false;
};

}  // namespace lathe
