#include "chat/output/call_reader.h"

#include <algorithm>

#include "chat/output/arguments.h"
#include "core/ascii.h"
#include "core/json.h"
#include "text/schema/keywords.h"

namespace lathe {
namespace {

// {"name": ..., "arguments": ...}, in any order, and perhaps with the arguments in a string.
std::optional<ToolCall> read_object_call(TextCursor& cursor, const CallFormat& format, const ToolUse& use) {
  const std::optional<Json> object = read_braced_json(cursor);
  if (!object) return std::nullopt;
  const Json& name = schema::keyword_or_empty(*object, "name");
  if (std::none_of(use.tools.begin(), use.tools.end(), [&](const Tool& tool) { return name == tool.name; }))
    return std::nullopt;
  std::optional<Json> arguments;
  for (const auto& [key, value] : object->items()) {
    if (is_one_of(key, {"name", "id", "type"})) continue;
    // Any other key would be lost.
    if (arguments || !is_one_of(key, {"arguments", "parameters"})) return std::nullopt;
    arguments =
        value.is_string() ? strict_json(value.get_ref<const std::string&>()).value_or(nullptr) : value;
  }
  if (!arguments && !format.is_bare()) arguments = Json::object();
  if (!arguments || !arguments->is_object()) return std::nullopt;
  return ToolCall{name.get<std::string>(), to_line(*arguments)};
}

std::optional<ToolCall> read_call(TextCursor& cursor, const CallFormat& format, const ToolUse& use) {
  if (format.is_object()) return read_object_call(cursor, format, use);
  cursor.skip_spaces();
  // One name may be the start of another.
  const Tool* called = nullptr;
  for (const Tool& tool : use.tools) {
    if (cursor.rest.starts_with(tool.name) && (!called || tool.name.size() > called->name.size()))
      called = &tool;
  }
  if (!called) return std::nullopt;
  cursor.rest.remove_prefix(called->name.size());
  if (!cursor.skip(format.after_name)) return std::nullopt;
  const std::optional<Json> arguments = read_arguments(cursor, format, *called);
  return arguments ? std::optional(ToolCall{called->name, to_line(*arguments)}) : std::nullopt;
}

}  // namespace

std::optional<ReadCalls> read_calls(std::string_view text, const CallFormat& format, const ToolUse& use) {
  // Models sometimes stop right after the JSON, which shows by itself that it is whole.
  const bool may_lack_closing = format.syntax == ArgumentSyntax::json;
  ReadCalls read;
  size_t closed = 0;  // how many of the calls a closing follows
  TextCursor cursor{text};
  for (bool more = cursor.skip(format.opening); more;
       more = format.allows_several && cursor.skip(format.between)) {
    std::optional<ToolCall> call = read_call(cursor, format, use);
    if (!call) break;
    read.calls.push_back(std::move(*call));
    TextCursor end = cursor;
    if (end.skip(format.closing) || (may_lack_closing && trimmed(end.rest).empty())) {
      closed = read.calls.size();
      read.size = text.size() - end.rest.size();
    }
  }
  read.calls.resize(closed);
  return closed > 0 ? std::optional(std::move(read)) : std::nullopt;
}

}  // namespace lathe
