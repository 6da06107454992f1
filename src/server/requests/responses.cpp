#include "server/requests/responses.h"

#include <algorithm>
#include <utility>

#include "core/json_numbers.h"
#include "server/requests/output_parameters.h"

namespace lathe::server {
namespace {

Json member_or(const Json& object, const char* key, const Json& fallback = {}) {
  return object.contains(key) && !object[key].is_null() ? object[key] : fallback;
}

void refuse_unsupported(Parameters& p) {
  for (const char* name : {"previous_response_id", "conversation", "prompt"}) {
    if (p.find(name))
      p.refuse(name, "Lathe stores no state. Send the whole conversation as input.", "unsupported_parameter");
  }
  p.allow_only("background", false);
  p.allow_only("truncation", "disabled");
  p.allow_only("top_logprobs", 0);
  p.allow_only("n", 1);
  p.ignore({"max_tool_calls"});  // of built-in tools
  if (const Json* extras = p.find("include");
      extras && std::find(extras->begin(), extras->end(), "message.output_text.logprobs") != extras->end())
    p.refuse("include", "log-probabilities come from /v1/chat/completions.", "unsupported_value");
  const Json* tools = p.find("tools");
  const auto is_function = [](const Json& tool) { return member_or(tool, "type") == "function"; };
  if (tools && !(tools->is_array() && std::all_of(tools->begin(), tools->end(), is_function)))
    p.refuse("tools", "expected a list of tools of type function. Lathe has no others.", "unsupported_value");
}

// Conversation reads such items, but an answer's text and the calls after it have to stay one turn.
Json as_messages(const Parameters& p, Json input) {
  if (input.is_string()) return Json::array({Json{{"role", "user"}, {"content", std::move(input)}}});
  if (!input.is_array() || input.empty())
    p.refuse("input", "expected a text or a list of at least one item.");
  Json items = Json::array();
  for (Json& item : input) {
    const Json type = member_or(item, "type", "message");
    if (type != "message" && type != "reasoning" && type != "function_call" &&
        type != "function_call_output") {
      p.refuse("input", fmt::format("Lathe does not support items of type {:.100}.", to_line(type)),
               "unsupported_value");
    }
    if (type == "function_call" && !items.empty() && member_or(items.back(), "role") == "assistant") {
      Json& calls = items.back()["tool_calls"];
      if (!calls.is_array()) calls = Json::array();
      item.erase("id");  // which names the item, and not the call
      calls.push_back(std::move(item));
    } else {
      items.push_back(std::move(item));
    }
  }
  return items;
}

}  // namespace

ChatPrompt read_response_input(Parameters& p, const std::string& body, Request& request, Json& settings) {
  refuse_unsupported(p);
  p.require("input");
  Json written = parse_json_keeping_digits(body, "the body");
  ChatPrompt prompt{.parameter = "input"};
  prompt.messages = as_messages(p, std::move(written["input"]));
  if (const auto instructions = p.text("instructions"))
    prompt.messages.insert(prompt.messages.begin(), Json{{"role", "system"}, {"content", *instructions}});
  prompt.tools = member_or(written, "tools");
  prompt.read_options(p, written);
  if (auto reasoning = p.object("reasoning"))
    prompt.set_reasoning_effort(reasoning->text("effort"), request.model->text);
  if (auto text = p.object("text")) {
    if (const auto format = text->object("format")) read_format(*format, request.sampling.constraint);
  }

  settings = {{"tools", member_or(written, "tools", Json::array())},
              {"tool_choice", member_or(written, "tool_choice", "auto")},
              {"parallel_tool_calls", member_or(written, "parallel_tool_calls", true)},
              {"text", member_or(written, "text", Json{{"format", {{"type", "text"}}}})},
              {"metadata", member_or(written, "metadata", Json::object())},
              {"store", false},
              {"truncation", "disabled"}};
  for (const char* name : {"instructions", "max_output_tokens", "reasoning", "temperature", "top_p"})
    settings[name] = member_or(written, name);
  return prompt;
}

}  // namespace lathe::server
