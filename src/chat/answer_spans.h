#pragma once

#include <functional>
#include <string>
#include <vector>

#include "text/jinja/value.h"
#include "text/tokenizer/tokenizer.h"

// Finds the assistant's part of a rendered chat by comparing it with other renderings, so the template needs
// no annotations, and a message's text cannot be mistaken for a marker.
namespace lathe {

using RenderChat = std::function<std::string(const jinja::List& messages, bool add_generation_prompt)>;

// How a template frames an answer.
struct AnswerFrame {
  // Learns it from a short made-up chat. What the template will not show stays empty.
  static AnswerFrame probe(const RenderChat& render, const std::string& eos_token);

  std::string header;    // the generation prompt
  std::string trailer;   // what follows the last answer's end-of-turn token
  std::string late_end;  // the end token of a template that leaves the last answer open
};

// A span for each assistant message. `text` is render(messages, false). Throws InputError naming `file`.
std::vector<TextSpan> find_answers(const std::string& text, const jinja::List& messages,
                                   const RenderChat& render, const AnswerFrame& frame,
                                   const std::string& file);

// The dict that holds a tool call's name and arguments: its "function", or the call itself.
jinja::Value function_of(const jinja::Value& call);
jinja::Value with_function(const jinja::Value& call, const jinja::Value& function);

// Empty for a message with none.
jinja::List tool_calls_of(const jinja::Value& message);

}  // namespace lathe
