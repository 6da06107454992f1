#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/json_fwd.h"
#include "core/os/file_set.h"
#include "text/tokenizer/tokenizer.h"

namespace lathe {

struct RenderedChat {
  std::string text;
  // What the model itself would write in each assistant turn: its content, tool calls and end-of-turn token.
  std::vector<TextSpan> answers;
};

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

  // The Jinja for chats without tools.
  const std::string& source() const;

  std::string render(const Json& messages, const Json& tools, bool add_generation_prompt) const;
  RenderedChat render_for_training(const Json& messages, const Json& tools) const;

 private:
  struct State;
  explicit ChatTemplate(State state);

  std::shared_ptr<const State> state_;
};

}  // namespace lathe
