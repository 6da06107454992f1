#include "data/examples/layout.h"

#include <set>

#include "chat/prompt_style.h"
#include "chat/reasoning.h"
#include "chat/standard_message.h"
#include "chat/templated_chat.h"
#include "data/examples/example_builder.h"
#include "text/tokenizer/plain_text.h"

namespace lathe {
namespace {

using Start = ExampleBuilder::Start;

// Where a template rewrites earlier turns, each answer costs the whole chat before it. A longer chat than
// this is therefore laid out only as far as the cut.
constexpr size_t kAlwaysWholeMessages = 64;

std::string plain_prompt(const Pair& pair, const TextFormat& format) {
  const std::string& system = pair.system.empty() ? format.system : pair.system;
  return (system.empty() ? "" : system + "\n\n") +
         (pair.alpaca ? alpaca_prompt(pair.prompt, pair.input) : pair.request());
}

Conversation opening_turns(const Pair& pair) {
  Conversation chat{.template_kwargs = pair.template_kwargs, .input = pair.input};
  chat.add("user", pair.request());
  chat.set_default_system(pair.system);
  return chat;
}

// Without a template. An answer that spells out its own end gets no second one.
void append_exchange(ExampleBuilder& builder, const TextFormat& format, const std::string& prompt,
                     std::string answer, float weight) {
  const bool is_empty = answer.empty();
  builder.append(answer.insert(0, prompt), builder.ids().empty() ? Start::opening : Start::continuation,
                 prompt.size(), weight);
  if (format.end_of_text && (is_empty || builder.ids().empty() || builder.ids().back() != format.end_of_text))
    builder.append_token(*format.end_of_text, weight);
}

void append_plain_chat(ExampleBuilder& builder, const Conversation& chat, const TextFormat& format,
                       bool add_generation_prompt) {
  constexpr const char* kAssistant = "Assistant:\n";
  std::string context = chat.tools.is_null() ? "" : fmt::format("Tools:\n{}\n\n", to_line(chat.tools));
  for (size_t i = 0; i < chat.messages.size(); ++i) {
    const Json& message = chat.messages[i];
    auto role = message["role"].get<std::string>();
    std::string text = content_with_calls(message);
    if (role == "assistant") {
      if (message.contains("reasoning")) text = with_reasoning(message["reasoning"].get<std::string>(), text);
      append_exchange(builder, format, context + kAssistant, std::move(text), chat.weights[i]);
      context = format.end_of_text ? "" : "\n\n";
    } else {
      role[0] = static_cast<char>(std::toupper(role[0]));
      context += fmt::format("{}:\n{}\n\n", role, text);
    }
  }
  if (add_generation_prompt) context += kAssistant;
  if (!context.empty())
    builder.append(context, builder.ids().empty() ? Start::opening : Start::continuation, context.size(), 0);
}

void add_plain_chat(ExampleBuilder& builder, Conversation chat, const TextFormat& format) {
  chat.set_default_system(format.system);
  append_plain_chat(builder, chat, format, false);
  builder.finish_example();
  std::set<std::string> keys;
  for (const Json& message : chat.messages) {
    for (const auto& entry : message.items()) {
      if (!is_standard_key(entry.key()) && keys.insert(entry.key()).second)
        builder.row().losses.push_back(unread_key_warning(entry.key()));
    }
  }
}

void add_templated_chat(ExampleBuilder& builder, Conversation conversation, const TextFormat& format) {
  const TemplatedChat templated(std::move(conversation), format);
  const Conversation& chat = templated.chat();
  AnswerGaps gaps;
  bool is_abandoned = false;
  templated.render_for_training([&](const RenderedChat& rendered) {
    gaps |= rendered.gaps;
    std::vector<WeightedSpan> answers;
    answers.reserve(rendered.answers.size());
    for (size_t i = 0; i < rendered.answers.size(); ++i)
      answers.push_back({rendered.answers[i], chat.weights[rendered.messages[i]]});
    const bool fits =
        builder.add_chat(rendered.text, answers) || chat.messages.size() <= kAlwaysWholeMessages;
    is_abandoned |= !fits;
    return fits;
  });
  if (is_abandoned) builder.estimate_length(templated.render(false));
  builder.row().losses = templated.losses(gaps);
}

void add_chat(ExampleBuilder& builder, Conversation chat, const TextFormat& format) {
  std::set<std::string> losses = std::move(chat.losses);
  if (!chat.trained().empty() && chat.messages.back()["role"] != "assistant")
    losses.insert("the messages after a chat's last answer are not used. Add an answer to them.");
  (format.chat ? add_templated_chat : add_plain_chat)(builder, std::move(chat), format);
  builder.row().losses.insert(builder.row().losses.end(), losses.begin(), losses.end());
}

bool has_template_kwargs(const RowContent& content) {
  if (const auto* pair = std::get_if<Pair>(&content)) return !pair->template_kwargs.empty();
  const auto* chat = std::get_if<Conversation>(&content);
  return chat && !chat->template_kwargs.empty();
}

}  // namespace

LaidOutRow lay_out_row(RowContent content, const TextFormat& format, int64_t max_length) {
  ExampleBuilder builder(*format.tokenizer, max_length);
  std::vector<std::string>& losses = builder.row().losses;
  if (!format.chat && has_template_kwargs(content))
    losses.emplace_back(
        "\"chat_template_kwargs\" is not used, as the model has no chat template. Give one with "
        "--prompt-style.");
  if (auto* chat = std::get_if<Conversation>(&content)) {
    add_chat(builder, std::move(*chat), format);
  } else if (auto* pair = std::get_if<Pair>(&content); pair && format.chat) {
    Conversation turns = opening_turns(*pair);
    turns.add("assistant", std::move(pair->completion));
    add_chat(builder, std::move(turns), format);
  } else if (pair) {
    append_exchange(builder, format, plain_prompt(*pair, format), std::move(pair->completion), 1);
  } else if (auto& text = std::get<std::string>(content); !text.empty()) {
    append_exchange(builder, format, "", std::move(text), 1);
  }
  builder.finish_example();
  return std::move(builder.row());
}

std::vector<TokenId> lay_out_prompt(const RowContent& content, const TextFormat& format) {
  if (const auto* text = std::get_if<std::string>(&content))
    return encode_opening(*format.tokenizer, *text).ids;
  const auto* pair = std::get_if<Pair>(&content);
  if (pair && !format.chat) return encode_opening(*format.tokenizer, plain_prompt(*pair, format)).ids;
  return lay_out_transcript(pair ? opening_turns(*pair) : std::get<Conversation>(content), format, true);
}

std::vector<TokenId> lay_out_transcript(Conversation chat, const TextFormat& format,
                                        bool add_generation_prompt) {
  if (format.chat)
    return format.tokenizer
        ->encode(TemplatedChat(std::move(chat), format).render(add_generation_prompt), false)
        .ids;
  ExampleBuilder builder(*format.tokenizer, INT32_MAX);
  chat.set_default_system(format.system);
  append_plain_chat(builder, chat, format, add_generation_prompt);
  return builder.ids();
}

}  // namespace lathe
