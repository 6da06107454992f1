#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "core/json_fwd.h"

namespace lathe {

enum class ArgumentSyntax : uint8_t {
  json,      // {"city": "Oslo"}
  tagged,    // <parameter=city>Oslo</parameter>, where only the schema tells a string from other values
  unquoted,  // {city:<|"|>Oslo<|"|>}, as Gemma 4 writes it
  python,    // city="Oslo"
};

// Stands for a call's id in the texts of a CallFormat.
constexpr char kCallIdPlace = '\x01';

// How a model writes tool calls: opening, a call, any more calls each after `between`, and closing.
// A call is before_name, the name, after_name, the arguments, and after_arguments.
struct CallFormat {
  // Learns it from what `write` gives for lists of made-up calls. `write` throws InputError for a list that
  // it cannot write. Empty unless the result reads other calls back as they were.
  static std::optional<CallFormat> probe(const std::function<std::string(const Json& calls)>& write);

  // Whether a call is one JSON object that holds both the name and the arguments.
  bool is_object() const { return !before_name.empty(); }
  // Whether nothing marks a call but that a line starts with it.
  bool is_bare() const { return opening.empty(); }

  std::string trigger;  // where this occurs in an answer, calls may start
  std::string opening, between, closing;
  std::string before_name, after_name, after_arguments;
  bool allows_several = false;

  ArgumentSyntax syntax = ArgumentSyntax::json;
  std::string before_key, after_key, after_value;  // tagged
  std::string quote;                               // unquoted: what is around a string
};

// The tools that the made-up calls belong to.
Json probe_tools();
// One of those calls, as a message holds it. `which` is 0 or 1.
Json probe_call(int which, const Json& arguments);

// Up to the bracket that ends the marker at the start of `text`, such as <tool_call>. All of it if there is
// none.
std::string_view first_marker(std::string_view text);

}  // namespace lathe
