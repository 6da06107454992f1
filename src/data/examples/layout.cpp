#include "data/examples/layout.h"

#include <algorithm>

#include "chat/prompt_style.h"
#include "core/error.h"
#include "text/tokenizer/plain_text.h"

namespace lathe {
namespace {

std::string plain_prompt(const Pair& pair) {
  return (pair.system.empty() ? "" : pair.system + "\n\n") +
         (pair.alpaca ? alpaca_prompt(pair.prompt, pair.input) : pair.request());
}

Conversation opening_turns(const Pair& pair) {
  Conversation chat{.input = pair.input};
  if (!pair.system.empty()) chat.add("system", pair.system);
  chat.add("user", pair.request());
  return chat;
}

void append(Example& example, const std::vector<TokenId>& ids, bool trained) {
  example.ids.insert(example.ids.end(), ids.begin(), ids.end());
  example.trained.resize(example.ids.size(), trained);
}

// Trains the tokens from `first` on that overlap an answer. `offset` is where the encoded text starts.
void append_masked(Example& example, const Encoding& encoding, size_t first, size_t offset,
                   const std::vector<TextSpan>& answers) {
  auto answer = answers.begin();
  for (size_t i = first; i < encoding.ids.size(); ++i) {
    const size_t begin = offset + encoding.spans[i].begin;
    const size_t end = std::max(offset + encoding.spans[i].end, begin + 1);
    while (answer != answers.end() && (answer->end <= begin || answer->end == answer->begin)) ++answer;
    example.ids.push_back(encoding.ids[i]);
    example.trained.push_back(answer != answers.end() && answer->begin < end);
  }
}

// Appends `text`. Its first `prompt_bytes` get the ids that they would have alone, because sampling starts
// from those ids. The model could never generate a token that spans the prompt and the answer.
void append_after_prompt(Example& example, const Tokenizer& tokenizer, std::string_view text,
                         size_t prompt_bytes, const std::vector<TextSpan>& answers,
                         const std::function<Encoding(std::string_view)>& encode) {
  const std::vector<TokenId> prompt = encode(text.substr(0, prompt_bytes)).ids;
  const Encoding whole = encode(text);
  append(example, prompt, false);
  if (whole.ids.size() >= prompt.size() && std::equal(prompt.begin(), prompt.end(), whole.ids.begin())) {
    append_masked(example, whole, prompt.size(), 0, answers);
  } else {
    append_masked(example, encode_continuation(tokenizer, text.substr(prompt_bytes)), 0, prompt_bytes,
                  answers);
  }
}

// Without a template. An answer that spells out its own end gets no second one.
void append_exchange(Example& example, const TextFormat& format, const std::string& prompt,
                     const std::optional<std::string>& answer, bool trained) {
  const Tokenizer& tokenizer = *format.tokenizer;
  const bool opens = example.ids.empty();
  const auto encode = [&](std::string_view text) {
    return opens ? encode_opening(tokenizer, text) : encode_continuation(tokenizer, text);
  };
  if (!answer) return append(example, encode(prompt).ids, false);
  const std::string text = prompt + *answer;
  append_after_prompt(example, tokenizer, text, prompt.size(),
                      {{prompt.size(), trained ? text.size() : prompt.size()}}, encode);
  if (format.end_of_text &&
      (answer->empty() || example.ids.empty() || example.ids.back() != format.end_of_text))
    append(example, {*format.end_of_text}, trained);
}

Example lay_out_plain_chat(const Conversation& chat, const TextFormat& format, bool add_generation_prompt) {
  constexpr const char* kAssistant = "Assistant:\n";
  Example example;
  std::string context = chat.tools.is_null() ? "" : fmt::format("Tools:\n{}\n\n", to_line(chat.tools));
  size_t turn = 0;
  for (const Json& message : chat.messages) {
    auto role = message["role"].get<std::string>();
    if (role == "assistant") {
      append_exchange(example, format, context + kAssistant, content_with_calls(message),
                      chat.trained[turn++]);
      context = format.end_of_text ? "" : "\n\n";
    } else {
      role[0] = static_cast<char>(std::toupper(role[0]));
      context += fmt::format("{}:\n{}\n\n", role, content_with_calls(message));
    }
  }
  if (add_generation_prompt) context += kAssistant;
  if (!context.empty()) append_exchange(example, format, context, std::nullopt, false);
  return example;
}

bool renders_calls(const ChatTemplate& chat_template, const Conversation& chat) {
  constexpr const char* kProbe = "lathe_probe_function";
  Json probed = chat.messages;
  for (Json& message : probed) {
    if (message.contains("tool_calls")) message["tool_calls"][0]["function"]["name"] = kProbe;
  }
  return chat_template.render(probed, chat.tools, false).find(kProbe) != std::string::npos;
}

// Gives the last user turn's instruction and input as fields of their own too.
void part_request(Json& messages, const std::string& input) {
  const auto request = std::find_if(messages.rbegin(), messages.rend(),
                                    [](const Json& message) { return message["role"] == "user"; });
  const auto content = (*request)["content"].get<std::string>();
  (*request)["instruction"] = content.substr(0, content.size() - input.size() - 2);
  (*request)["input"] = input;
}

Json messages_for(const TextFormat& format, const Conversation& chat, TemplateGaps& gaps) {
  Json messages = chat.messages;
  if (!chat.input.empty() && has_prompt_style(format)) part_request(messages, chat.input);
  // A template that knows nothing of tool calls would turn each into an empty answer.
  const auto has_calls = [](const Json& message) { return message.contains("tool_calls"); };
  if (std::none_of(messages.begin(), messages.end(), has_calls) || renders_calls(*format.chat, chat))
    return messages;
  gaps.tool_calls = true;
  for (Json& message : messages) {
    message["content"] = content_with_calls(message);
    message.erase("tool_calls");
  }
  return messages;
}

std::vector<TextSpan> trained_answers(const RenderedChat& rendered, const std::vector<bool>& trained) {
  if (std::find(trained.begin(), trained.end(), false) == trained.end()) return rendered.answers;
  if (rendered.answers.size() != trained.size()) {
    fail_input(
        "the chat template shows {} of {} assistant turns, so it is unclear which to leave untrained. Split "
        "the chat into rows with one answer each.",
        rendered.answers.size(), trained.size());
  }
  std::vector<TextSpan> answers;
  for (size_t i = 0; i < trained.size(); ++i) {
    if (trained[i]) answers.push_back(rendered.answers[i]);
  }
  return answers;
}

Example lay_out_rendered(const TextFormat& format, const std::string& text, size_t prompt_bytes,
                         const std::vector<TextSpan>& answers) {
  Example example;
  append_after_prompt(example, *format.tokenizer, text, prompt_bytes, answers,
                      [&](std::string_view part) { return format.tokenizer->encode(part, false); });
  return example;
}

Example lay_out_chat(const Conversation& chat, const TextFormat& format, TemplateGaps& gaps) {
  if (!format.chat) return lay_out_plain_chat(chat, format, false);
  const Json messages = messages_for(format, chat, gaps);
  const RenderedChat rendered = format.chat->render_for_training(messages, chat.tools);
  if (!chat.tools.is_null() && format.chat->render(messages, Json(), false) == rendered.text)
    gaps.tools = true;
  // A style may well end in a space, which would merge into the answer.
  const bool keeps_prompt = !rendered.answers.empty() && has_prompt_style(format);
  return lay_out_rendered(format, rendered.text, keeps_prompt ? rendered.answers[0].begin : 0,
                          trained_answers(rendered, chat.trained));
}

Example lay_out_pair(const Pair& pair, const TextFormat& format, TemplateGaps& gaps) {
  if (!format.chat) {
    Example example;
    append_exchange(example, format, plain_prompt(pair), pair.completion, true);
    return example;
  }
  Json messages = messages_for(format, opening_turns(pair), gaps);
  const std::string prompt = format.chat->render(messages, Json(), true);
  messages.push_back({{"role", "assistant"}, {"content", pair.completion}});
  const RenderedChat rendered = format.chat->render_for_training(messages, Json());
  return lay_out_rendered(format, rendered.text, rendered.text.starts_with(prompt) ? prompt.size() : 0,
                          rendered.answers);
}

}  // namespace

Example lay_out_example(const RowContent& content, const TextFormat& format, TemplateGaps& gaps) {
  Example example;
  if (const auto* chat = std::get_if<Conversation>(&content)) {
    example = lay_out_chat(*chat, format, gaps);
  } else if (const auto* pair = std::get_if<Pair>(&content)) {
    example = lay_out_pair(*pair, format, gaps);
  } else if (const auto& text = std::get<std::string>(content); !text.empty()) {
    append_exchange(example, format, "", text, true);
  }
  if (!example.trained.empty()) example.trained[0] = false;
  return example;
}

std::vector<TokenId> lay_out_prompt(const RowContent& content, const TextFormat& format) {
  if (const auto* text = std::get_if<std::string>(&content))
    return encode_opening(*format.tokenizer, *text).ids;
  if (const auto* pair = std::get_if<Pair>(&content))
    return lay_out_prompt(format.chat ? RowContent(opening_turns(*pair)) : plain_prompt(*pair), format);
  return lay_out_transcript(std::get<Conversation>(content), format, true);
}

std::vector<TokenId> lay_out_transcript(const Conversation& chat, const TextFormat& format,
                                        bool add_generation_prompt) {
  if (!format.chat) return lay_out_plain_chat(chat, format, add_generation_prompt).ids;
  TemplateGaps gaps;
  const Json messages = messages_for(format, chat, gaps);
  return format.tokenizer->encode(format.chat->render(messages, chat.tools, add_generation_prompt), false)
      .ids;
}

}  // namespace lathe
