#include "chat/output/format.h"

#include <algorithm>
#include <deque>
#include <mutex>

#include "chat/conversation.h"
#include "chat/messages.h"
#include "core/ascii.h"
#include "core/error.h"
#include "text/utf8.h"

namespace lathe {
namespace {

constexpr const char* kProbeAnswer = "Zq7answer";

Json chat_ending_in(Json answer) {
  answer["role"] = "assistant";
  return Json::array({{{"role", "user"}, {"content", "Hello"}}, std::move(answer)});
}

Json answer_with_calls(const Json& calls) { return {{"content", ""}, {"tool_calls", calls}}; }

// Empty if the template refuses the message.
std::string rendering_of(const ChatTemplate& chat, const Json& answer) {
  try {
    return chat.render(chat_ending_in(answer), answer.contains("tool_calls") ? probe_tools() : Json(), false);
  } catch (const InputError&) {
    return "";
  }
}

void learn_thoughts(OutputFormat& format, const ChatTemplate& chat) {
  format.has_thoughts = chat.mentions(kThinkOpen) || chat.mentions(kThinkClose);
  Json answer = {{"content", kProbeAnswer}, {"reasoning_content", kProbe}};
  std::string text = rendering_of(chat, answer);
  if (text.find(kProbe) == text.npos) {
    // Some of Gemma 4's templates show a thought only before a call.
    answer["tool_calls"] = Json::array({probe_call(0, Json::object())});
    text = rendering_of(chat, answer);
  }
  const size_t at = text.find(kProbe), marker = text.find_last_of("<[", at);
  if (at == text.npos || marker == text.npos) return;
  const std::string_view opening = trimmed(std::string_view(text).substr(marker, at - marker));
  const std::string_view after = trimmed(std::string_view(text).substr(at + std::string_view(kProbe).size()));
  const std::string_view closing = first_marker(after);
  if (closing.empty() || closing == after) return;
  if (!answer.contains("tool_calls") && !trimmed(after.substr(closing.size())).starts_with(kProbeAnswer))
    return;
  format.has_thoughts = true;
  format.thought_opening = opening;
  format.thought_closing = closing;
}

// What training would have the model write, without an empty thought and without the token that ends the
// turn.
std::string written_calls(const ChatTemplate& chat, const OutputFormat& format, const Json& calls) {
  const RenderedChat rendered =
      chat.render_for_training(chat_ending_in(answer_with_calls(calls)), probe_tools());
  if (rendered.answers.empty()) fail_input("the template writes no answer");
  const TextSpan span = rendered.answers.back();
  std::string text = rendered.text.substr(span.begin, span.end - span.begin);
  if (const size_t at = text.find(format.thought_closing); at != text.npos)
    text.erase(0, at + format.thought_closing.size());
  const std::string_view end = trimmed(chat.end_of_turn());
  if (text.ends_with(end)) return text.substr(0, text.size() - end.size());
  // Another token may end a turn with calls, such as Gemma 4's <|tool_response>.
  const size_t last = text.rfind('<');
  return last != text.npos && text.ends_with('>') ? text.substr(0, last) : text;
}

// gpt-oss writes each part as a message of its own. Its template spells a call in one of the several ways
// that the format allows, and the model prefers another.
OutputFormat harmony_format() {
  OutputFormat format{true, "<|channel|>analysis<|message|>", "<|end|><|start|>assistant",
                      "<|channel|>final<|message|>"};
  const auto add = [&](const std::string& opening, const std::string& channel) {
    for (const char* type : {" <|constrain|>json", " json", ""})
      format.calls.push_back(
          {.trigger = opening, .opening = opening, .after_name = channel + type + "<|message|>"});
  };
  add("<|channel|>commentary to=functions.", "");
  add(" to=functions.", "<|channel|>commentary");
  return format;
}

OutputFormat learn_format(const std::optional<ChatTemplate>& chat) {
  OutputFormat format;
  if (chat) {
    const std::string reasoned =
        rendering_of(*chat, {{"content", kProbeAnswer}, {"reasoning_content", kProbe}});
    if (reasoned.find(harmony_format().thought_opening) != reasoned.npos) return harmony_format();
    learn_thoughts(format, *chat);
  }
  const Json call = probe_call(0, {{kProbe, 1}});
  const std::string shown = chat ? rendering_of(*chat, answer_with_calls(Json::array({call}))) : "";
  // Training writes calls into the content if the template would leave them out.
  const bool are_content = !chat || (!shown.empty() && shown.find(kProbe) == shown.npos);
  std::optional<CallFormat> calls = CallFormat::probe([&](const Json& list) {
    return are_content ? content_with_calls(answer_with_calls(list)) : written_calls(*chat, format, list);
  });
  if (!calls) return format;
  format.calls.push_back(*calls);
  // Mistral's models may leave out the id that their template puts after the name.
  if (const size_t id = calls->after_name.find(kCallIdPlace);
      id != std::string::npos && !calls->is_object()) {
    calls->after_name.erase(0, id + 1);
    format.calls.push_back(*calls);
  }
  return format;
}

std::vector<TokenId> special_tokens_in(const OutputFormat& format, const Tokenizer& tokenizer) {
  std::vector<std::string> texts = {format.thought_opening, format.thought_closing, format.content_opening};
  for (const CallFormat& c : format.calls) {
    texts.insert(texts.end(), {c.opening, c.between, c.closing, c.after_name, c.before_key, c.after_key,
                               c.after_value, c.quote});
  }
  std::vector<TokenId> tokens;
  for (const std::string& text : texts) {
    for (const TokenId id : tokenizer.encode(repair_utf8(text), false).ids) {
      // The unknown token is special too, but is not spelt in the text.
      if (tokenizer.is_special(id) && text.find(tokenizer.token_bytes(id, false)) != text.npos &&
          std::find(tokens.begin(), tokens.end(), id) == tokens.end())
        tokens.push_back(id);
    }
  }
  return tokens;
}

struct KnownFormat {
  std::weak_ptr<const Tokenizer> tokenizer;
  std::optional<std::string> source;
  std::shared_ptr<const OutputFormat> format;
};

}  // namespace

std::shared_ptr<const OutputFormat> OutputFormat::of(const TextFormat& text) {
  constexpr size_t kRemembered = 32;
  static std::mutex mutex;
  static std::deque<KnownFormat> known;
  const std::scoped_lock lock(mutex);
  for (const auto& [tokenizer, source, format] : known) {
    const bool is_same = !tokenizer.owner_before(text.tokenizer) && !text.tokenizer.owner_before(tokenizer);
    if (is_same && (text.chat ? source == text.chat->source() : !source)) return format;
  }
  OutputFormat format = learn_format(text.chat);
  if (text.tokenizer) format.marker_tokens = special_tokens_in(format, *text.tokenizer);
  if (known.size() == kRemembered) known.pop_front();
  known.push_back({text.tokenizer, text.chat ? std::optional(text.chat->source()) : std::nullopt,
                   std::make_shared<const OutputFormat>(std::move(format))});
  return known.back().format;
}

std::vector<TokenId> OutputFormat::markers(const Tokenizer& tokenizer, bool has_tools) const {
  std::vector<TokenId> tokens = marker_tokens;
  const std::string others = thought_opening + thought_closing + content_opening;
  std::erase_if(tokens, [&](TokenId id) {
    return !has_tools && others.find(tokenizer.token_bytes(id, false)) == others.npos;
  });
  return tokens;
}

bool OutputFormat::opens_thought(std::string_view prompt) const {
  return trimmed(prompt).ends_with(thought_opening);
}

bool OutputFormat::closes_thought(std::string_view prompt) const {
  // In gpt-oss's format, the same text starts every turn.
  return content_opening.empty() && trimmed(prompt).ends_with(thought_closing);
}

}  // namespace lathe
