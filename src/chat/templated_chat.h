#pragma once

#include <string>
#include <vector>

#include "chat/conversation.h"
#include "chat/text_format.h"

namespace lathe {

// A chat, fitted to what a model's template can take. Training and sampling both render through this, and
// each message is fitted without regard to later ones, so they agree on every prompt.
class TemplatedChat {
 public:
  // `format` has a template.
  TemplatedChat(Conversation chat, const TextFormat& format);

  const Conversation& chat() const { return chat_; }

  std::string render(bool add_generation_prompt) const;
  void render_for_training(const RenderedChatSink& sink) const;

  // A sentence for each thing that the template drops or has no place for. `gaps` come from training.
  std::vector<std::string> losses(const AnswerGaps& gaps) const;

 private:
  void fit_tool_messages();
  void fit_tools();
  void drop_end_tokens(const TextFormat& format);
  bool shows_probe(const Json& messages, std::string_view form) const;
  // Of the prompt that follows the first `count` messages.
  void add_dropped_texts(size_t count, std::vector<std::string>& losses) const;
  void add_unread_keys(std::vector<std::string>& losses) const;

  Conversation chat_;
  ChatTemplate template_;
  bool calls_are_text_ = false, tools_are_text_ = false, has_style_fields_ = false;
};

}  // namespace lathe
