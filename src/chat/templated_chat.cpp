#include "chat/templated_chat.h"

#include <algorithm>

#include "chat/prompt_style.h"
#include "core/ascii.h"
#include "core/error.h"

namespace lathe {
namespace {

// A question and a call that every template with tools accepts. Mistral's wants an id of nine characters.
Json chat_with_call(const char* name) {
  const Json function = {{"name", name}, {"arguments", {{"a", "b"}}}};
  const Json call = {{"id", "a1b2c3d4e"}, {"type", "function"}, {"function", function}};
  return {{{"role", "user"}, {"content", "Hello"}},
          {{"role", "assistant"}, {"content", ""}, {"tool_calls", Json::array({call})}}};
}

// Gives the last user turn's instruction and input as fields of their own too.
void part_request(Json& messages, const std::string& input) {
  const auto request = std::find_if(messages.rbegin(), messages.rend(),
                                    [](const Json& message) { return message["role"] == "user"; });
  const auto content = (*request)["content"].get<std::string>();
  (*request)["instruction"] = content.substr(0, content.size() - input.size() - 2);
  (*request)["input"] = input;
}

}  // namespace

TemplatedChat::TemplatedChat(Conversation chat, const TextFormat& format)
    : chat_(std::move(chat)), template_(format.chat.value()) {
  if (!chat_.template_kwargs.is_null()) template_ = template_.with_variables(chat_.template_kwargs);
  chat_.set_default_system(format.system);
  has_style_fields_ = !chat_.input.empty() && has_prompt_style(format);
  if (has_style_fields_) part_request(chat_.messages, chat_.input);
  drop_end_tokens(format);
  fit_tool_messages();
  fit_tools();
}

// Tools that the template ignores go before the first message, as in a chat with no template.
void TemplatedChat::fit_tools() {
  if (chat_.tools.is_null()) return;
  const auto is_context = [](const Json& message) {
    return message["role"] == "system" || message["role"] == "user";
  };
  const auto first = std::find_if(chat_.messages.begin(), chat_.messages.end(), is_context);
  if (first == chat_.messages.end()) return;
  Json opening = Json::array({{{"role", "user"}, {"content", "Hello"}}});
  if ((*first)["role"] == "system") opening.insert(opening.begin(), *first);
  try {
    tools_are_text_ = template_.render(opening, chat_.tools, true) == template_.render(opening, Json(), true);
  } catch (const InputError&) {
    // It needs the tools, or else it refuses the real chat too.
  }
  if (tools_are_text_)
    (*first)["content"].get_ref<std::string&>().insert(0,
                                                       fmt::format("Tools:\n{}\n\n", to_line(chat_.tools)));
}

// An answer that spells out its own end gets no second one.
void TemplatedChat::drop_end_tokens(const TextFormat& format) {
  const std::string_view closing = trimmed(template_.end_of_turn());
  if (closing.empty()) return;
  const std::string eos = format.end_of_text ? format.tokenizer->token_bytes(*format.end_of_text, false) : "";
  const bool is_marker = closing.ends_with('>') || closing.ends_with(']');
  for (Json& message : chat_.messages) {
    if (message["role"] != "assistant") continue;
    auto& content = message["content"].get_ref<std::string&>();
    for (const std::string_view end : {std::string_view(eos), is_marker ? closing : std::string_view()}) {
      if (!end.empty() && trimmed(content).ends_with(end)) content.resize(content.rfind(end));
    }
  }
}

bool TemplatedChat::shows_probe(const Json& messages, std::string_view form) const {
  return template_.render(messages, chat_.tools, false).find(form) != std::string::npos;
}

void TemplatedChat::fit_tool_messages() {
  const auto has_calls = [](const Json& message) { return message.contains("tool_calls"); };
  // A template that knows nothing of tool calls would turn each into an empty answer.
  try {
    calls_are_text_ = std::any_of(chat_.messages.begin(), chat_.messages.end(), has_calls) &&
                      !shows_probe(chat_with_call(kProbe), kProbe);
  } catch (const InputError&) {
    // It may refuse the made-up chat. If it refuses the real one too, that error is reported.
  }
  // Some templates write a result as JSON themselves, and would quote text again. Others would print Python.
  const auto takes = [&](const Json& result) {
    Json messages = chat_with_call("f");
    messages.push_back({{"role", "tool"}, {"tool_call_id", "a1b2c3d4e"}, {"name", "f"}, {"content", result}});
    try {
      return shows_probe(messages, kProbe) && !shows_probe(messages, fmt::format("'{}'", kProbe));
    } catch (const InputError&) {
      return false;
    }
  };
  std::optional<bool> takes_object, takes_list;
  for (Json& message : chat_.messages) {
    if (calls_are_text_ && has_calls(message)) {
      message["content"] = content_with_calls(message);
      message.erase("tool_calls");
    }
    Json& content = message["content"];
    if (content.is_string()) continue;
    const Json object = {{kProbe, 1}};
    std::optional<bool>& is_taken = content.is_object() ? takes_object : takes_list;
    if (!is_taken) is_taken = takes(content.is_object() ? object : Json::array({object}));
    if (!*is_taken) content = content_of(message);
  }
}

std::string TemplatedChat::render(bool add_generation_prompt) const {
  return template_.render(chat_.messages, chat_.tools, add_generation_prompt);
}

void TemplatedChat::render_for_training(const RenderedChatSink& sink) const {
  template_.render_for_training(chat_.messages, chat_.tools, chat_.trained(), sink);
}

}  // namespace lathe
