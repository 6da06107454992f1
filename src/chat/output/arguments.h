#pragma once

#include <optional>
#include <string_view>

#include "chat/output/call_format.h"
#include "chat/output/tool_use.h"
#include "core/json_fwd.h"

// Reads a tool call's arguments in each syntax. Whatever is malformed gives nothing.
namespace lathe {

struct TextCursor {
  void skip_spaces();
  // Passes `expected` if it comes next, whatever white space either has. Otherwise it does not move.
  bool skip(std::string_view expected);

  std::string_view rest;
};

// Numbers keep their digits.
std::optional<Json> strict_json(std::string_view text);

std::optional<Json> read_braced_json(TextCursor& cursor);

std::optional<Json> read_arguments(TextCursor& cursor, const CallFormat& format, const Tool& tool);

}  // namespace lathe
