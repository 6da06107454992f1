#include "server/requests/chat_prompt.h"

#include <utility>

#include "chat/messages.h"
#include "chat/templated_chat.h"
#include "core/json_numbers.h"
#include "data/examples/layout.h"
#include "text/tokenizer/plain_text.h"
#include "text/utf8.h"

namespace lathe::server {
namespace {

// The chat up to the end of its last message's text, as transformers' continue_final_message gives it.
std::vector<TokenId> lay_out_unfinished(Conversation chat, const TextFormat& format) {
  Json& last = chat.messages.back();
  if (!last["content"].is_string() || last.contains("tool_calls") ||
      (!format.chat && last["role"] != "assistant"))
    fail_input(
        "continue_final_message: the last message cannot be continued. End with the assistant's text.");
  auto& content = last["content"].get_ref<std::string&>();
  if (!format.chat) {
    const std::vector<TokenId> start = encode_continuation(*format.tokenizer, content).ids;
    chat.truncate(chat.messages.size() - 1);
    std::vector<TokenId> ids = lay_out_transcript(std::move(chat), format, true);
    ids.insert(ids.end(), start.begin(), start.end());
    return ids;
  }
  // The space tells whether the template trims messages.
  const std::string mark = fmt::format("{} ", kProbe);
  content += mark;
  const std::string text = TemplatedChat(std::move(chat), format).render(false);
  const size_t end = text.rfind(kProbe);
  if (end == std::string::npos)
    fail_input("continue_final_message: the chat template leaves out the last message, so it cannot go on.");
  const std::string_view open = std::string_view(text).substr(0, end);
  const bool is_trimmed = text.compare(end, mark.size(), mark) != 0;
  return format.tokenizer->encode(is_trimmed ? trim_end(open, is_white_space) : open, false).ids;
}

}  // namespace

void ChatPrompt::read_options(Parameters& p, const Json& written) {
  if (p.object("chat_template_kwargs")) template_kwargs = written["chat_template_kwargs"];
  continues = p.flag("continue_final_message");
  add_generation_prompt = p.flag("add_generation_prompt", !continues);
  if (continues && add_generation_prompt)
    p.refuse("continue_final_message", "this excludes add_generation_prompt. Leave that out.");
}

void ChatPrompt::set_reasoning_effort(const std::optional<std::string>& effort, const TextFormat& format) {
  if (!effort || !format.chat) return;
  const auto set = [&](const char* variable, const Json& value) {
    if (format.chat->mentions(variable) && !template_kwargs.contains(variable))
      template_kwargs[variable] = value;
  };
  set("reasoning_effort", *effort);
  set("enable_thinking", *effort != "none");
}

std::vector<TokenId> ChatPrompt::encode(const Parameters& p, const TextFormat& format) const {
  Conversation chat{.template_kwargs = template_kwargs};
  p.blaming("tools", [&] { chat.set_tools(tools); });
  return p.blaming(parameter, [&] {
    chat.add_all(messages, parameter);
    if (chat.messages.empty()) fail_input("{}: expected at least one message.", parameter);
    return continues ? lay_out_unfinished(std::move(chat), format)
                     : lay_out_transcript(std::move(chat), format, add_generation_prompt);
  });
}

ChatPrompt read_chat_prompt(Parameters& p, const std::string& body) {
  const Json& messages = p.require("messages");
  if (!messages.is_array() || messages.empty())
    p.refuse("messages", "expected a list of at least one message.");
  Json written = parse_json_keeping_digits(body, "the body");
  ChatPrompt prompt;
  prompt.messages = std::move(written["messages"]);
  if (p.find("tools")) prompt.tools = std::move(written["tools"]);
  prompt.read_options(p, written);
  return prompt;
}

}  // namespace lathe::server
