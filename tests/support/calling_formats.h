#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "chat/output/parser.h"
#include "core/json.h"

namespace lathe {

struct CallingFormat {
  std::shared_ptr<const OutputFormat> format;
  std::string call;  // one that it reads
};

// One for each syntax of arguments, and one whose calls have no marker.
inline const std::vector<CallingFormat>& calling_formats() {
  static const std::vector<CallingFormat> kFormats = [] {
    const auto with = [](CallFormat calls, std::string call) {
      calls.allows_several = true;
      OutputFormat format{.has_thoughts = true};
      format.calls = {std::move(calls)};
      return CallingFormat{std::make_shared<const OutputFormat>(std::move(format)), std::move(call)};
    };
    return std::vector<CallingFormat>{
        {OutputFormat::of({}), R"({"name":"f","arguments":{"n":[1.50,"é"]}})"},
        with({"<call>", "<call>", "</call><call>", "</call>", R"({"name": ")", R"(", "arguments": )", "}"},
             R"(<call>{"name": "f", "arguments": {"s": "\"}"}}</call>)"),
        with({.trigger = "<call>",
              .opening = "<call>",
              .between = "</call><call>",
              .closing = "</call>",
              .syntax = ArgumentSyntax::tagged,
              .before_key = "<p=",
              .after_key = ">\n",
              .after_value = "\n</p>"},
             "<call>f<p=s>\n7\n</p><p=n>\n[True, 'a']\n</p></call>"),
        with({.trigger = "<call>",
              .opening = "<call>",
              .between = "</call><call>",
              .closing = "</call>",
              .syntax = ArgumentSyntax::unquoted,
              .quote = "<q>"},
             "<call>f{s:<q>a}<q>,n:[1,{k:None}]}</call>"),
        with({.trigger = "<call>",
              .opening = "<call>",
              .between = "), ",
              .closing = ")</call>",
              .after_name = "(",
              .syntax = ArgumentSyntax::python},
             "<call>f(s='a)', n=[1, None]), f()</call>")};
  }();
  return kFormats;
}

// The answer as it is read in pieces of `chunk` bytes, with one tool f.
inline ParsedOutput parse_in_chunks(const CallingFormat& calling, std::string_view prompt,
                                    std::string_view text, size_t chunk) {
  static const auto kTools = ToolUse::read(
      parse_json(R"([{"name": "f", "parameters": {"properties": {"s": {"type": "string"}}}}])", "tools"),
      nullptr, true);
  OutputParser parser(calling.format, kTools, prompt);
  ParsedOutput parsed;
  for (size_t at = 0; at < text.size(); at += chunk) parsed += parser.push(text.substr(at, chunk));
  return parsed += parser.finish();
}

}  // namespace lathe
