#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "chat/training_texts.h"
#include "core/json_fwd.h"
#include "core/os/file_set.h"

namespace lathe {

// A model's own chat template, rendered as transformers renders it. Threads may share one.
// `messages` is an array of {role, content, ...}; `tools` is an array, or null.
class ChatTemplate {
 public:
  // From chat_template.jinja or tokenizer_config.json. Empty if neither has a template.
  static std::optional<ChatTemplate> load(const FileSet& files);
  static std::optional<ChatTemplate> load(const Path& folder);

  // Another template, which may read the special tokens of the tokenizer in `files`.
  static ChatTemplate with_tokens_of(const FileSet& files, const std::string& source,
                                     const std::string& file_name);

  // `variables` is an object of what the template may read besides the chat, such as bos_token.
  ChatTemplate(const std::string& source, const Json& variables, const std::string& file_name);

  // The same template, which also reads `variables`, an object such as {"enable_thinking": false}.
  ChatTemplate with_variables(const Json& variables) const;
  // The same template, for which it is always this Unix time.
  ChatTemplate at_time(int64_t now) const;

  // The Jinja for chats without tools.
  const std::string& source() const;
  // Whether any of its Jinja has this word.
  bool mentions(std::string_view name) const;
  // What follows an answer's content to end the turn. It may be empty.
  const std::string& end_of_turn() const;

  std::string render(const Json& messages, const Json& tools, bool add_generation_prompt) const;
  // See write_training_texts().
  void render_for_training(const Json& messages, const Json& tools, const std::vector<size_t>& trained,
                           const RenderedChatSink& sink) const;
  // Of a chat that ends in the one answer to train.
  RenderedChat render_for_training(const Json& messages, const Json& tools) const;

 private:
  struct State;
  explicit ChatTemplate(State state);

  std::shared_ptr<const State> state_;
};

}  // namespace lathe
