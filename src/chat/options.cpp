#include "chat/options.h"

#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"
#include "text/utf8.h"

namespace lathe {

void add_chat_fields(Fields& f, ChatOptions& o) {
  f.add("--system", o.system, "A system message for every prompt that has none");
  f.add("--chat-template-kwargs", o.template_kwargs,
        "JSON for the chat template to read, such as '{\"enable_thinking\": false}'");
}

void apply_chat_options(TextFormat& format, const ChatOptions& options) {
  if (find_invalid_utf8(options.system))
    fail_input("--system is not valid UTF-8. Check the terminal's encoding.");
  format.system = options.system;
  if (options.template_kwargs.empty()) return;
  const Json variables = parse_json_object(options.template_kwargs, "--chat-template-kwargs");
  if (!format.chat)
    fail_input(
        "--chat-template-kwargs needs a chat template, and the model has none. Give one with "
        "--prompt-style.");
  format.chat = format.chat->with_variables(variables);
  for (const auto& entry : variables.items()) {
    if (!format.chat->mentions(entry.key()))
      warn(fmt::format("--chat-template-kwargs: the chat template does not read \"{}\".", entry.key()));
  }
}

}  // namespace lathe
