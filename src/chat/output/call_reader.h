#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "chat/output/call_format.h"
#include "chat/output/tool_use.h"

namespace lathe {

struct ToolCall {
  std::string name;
  std::string arguments;  // a JSON object

  bool operator==(const ToolCall&) const = default;
};

struct ReadCalls {
  std::vector<ToolCall> calls;
  size_t size = 0;  // of the text that they take up
};

// The calls at the start of `text`, up to the first that is malformed or names no tool. Empty if there are
// none. White space between the parts may differ from the format's.
std::optional<ReadCalls> read_calls(std::string_view text, const CallFormat& format, const ToolUse& use);

}  // namespace lathe
