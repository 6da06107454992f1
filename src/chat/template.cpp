#include "chat/template.h"

#include "core/error.h"
#include "core/json.h"
#include "text/jinja/template.h"
#include "text/tokenizer/file_names.h"
#include "text/tokenizer/tokenizer_config.h"

namespace lathe {
namespace {

using jinja::List;
using jinja::Value;

class BoundTemplate {
 public:
  BoundTemplate(const std::string& source, const Json& variables, const std::string& file)
      : parsed_(std::make_shared<const Parsed>(Parsed{source, {source, file}})) {
    variables_.set("documents", nullptr);
    add_variables(variables);
  }

  // They may change the generation prompt, so the frame is learnt again.
  void add_variables(const Json& variables) {
    for (const auto& [name, value] : variables.items()) variables_.set(name, to_value(value));
    const Value* eos = variables_.find("eos_token");
    frame_ = AnswerFrame::probe(renderer(nullptr), eos != nullptr && eos->is_string() ? eos->string() : "");
  }

  void set_time(int64_t now) { now_ = now; }
  const std::string& source() const { return parsed_->source; }
  const std::string& file() const { return parsed_->jinja.file(); }
  const AnswerFrame& frame() const { return frame_; }

  // Every rendering sees the same time, so that they can be compared.
  RenderChat renderer(const Json& tools) const {
    if (!tools.is_null() && !tools.is_array())
      fail_input("\"tools\" must be an array, not {}", tools.type_name());
    const RenderChat as_given = [this, tools = to_value(tools), now = now_.value_or(std::time(nullptr))](
                                    const List& messages, bool add_generation_prompt) {
      jinja::DictBuilder variables = variables_;
      variables.set("messages", Value(messages));
      variables.set("tools", tools);
      variables.set("add_generation_prompt", add_generation_prompt);
      return parsed_->jinja.render(std::move(variables), now);
    };
    return [as_given](const List& messages, bool add_generation_prompt) {
      return render_in_any_form(as_given, messages, add_generation_prompt);
    };
  }

 private:
  struct Parsed {
    std::string source;
    jinja::Template jinja;
  };

  std::shared_ptr<const Parsed> parsed_;
  jinja::DictBuilder variables_;
  std::optional<std::time_t> now_;
  AnswerFrame frame_;
};

Json tokens_of(const TokenizerConfig& config) {
  Json variables = Json::object();
  for (const auto& [role, token] : config.named_tokens) variables[role] = token.content;
  return variables;
}

}  // namespace

struct ChatTemplate::State {
  BoundTemplate usual;
  std::optional<BoundTemplate> with_tools;

  const BoundTemplate& choose(const Json& tools) const {
    return with_tools && !tools.is_null() ? *with_tools : usual;
  }
};

std::optional<ChatTemplate> ChatTemplate::load(const FileSet& files) {
  const TokenizerConfig config = TokenizerConfig::read(files);
  const Json variables = tokens_of(config);
  const bool in_files = files.find(tokenizer_files::kChatTemplate) != nullptr;
  const auto named = [&](const std::string& name, const char* file) -> std::optional<BoundTemplate> {
    if (const std::string* source = in_files ? files.find(file) : nullptr)
      return BoundTemplate(*source, variables, files.path_of(file));
    if (in_files || !config.chat_templates.contains(name)) return std::nullopt;
    return BoundTemplate(config.chat_templates.at(name), variables,
                         files.path_of(tokenizer_files::kConfig) + " (chat_template)");
  };
  std::optional<BoundTemplate> usual = named("default", tokenizer_files::kChatTemplate);
  if (!usual) return std::nullopt;
  return ChatTemplate(State{std::move(*usual), named("tool_use", tokenizer_files::kToolTemplate)});
}

std::optional<ChatTemplate> ChatTemplate::load(const Path& folder) {
  using namespace tokenizer_files;
  return load(FileSet::read(
      folder, {kModelConfig, kConfig, kSpecialTokens, kAddedTokens, kChatTemplate, kToolTemplate}));
}

ChatTemplate ChatTemplate::with_tokens_of(const FileSet& files, const std::string& source,
                                          const std::string& file_name) {
  return {source, tokens_of(TokenizerConfig::read(files)), file_name};
}

ChatTemplate::ChatTemplate(State state) : state_(std::make_shared<State>(std::move(state))) {}

ChatTemplate::ChatTemplate(const std::string& source, const Json& variables, const std::string& file_name)
    : ChatTemplate(State{BoundTemplate(source, variables, file_name)}) {}

ChatTemplate ChatTemplate::with_variables(const Json& variables) const {
  if (!variables.is_object())
    fail_input("chat_template_kwargs is of type {}. Give an object, such as {{\"enable_thinking\": false}}.",
               variables.type_name());
  for (const char* name : {"messages", "tools", "add_generation_prompt"}) {
    if (variables.contains(name)) fail_input("chat_template_kwargs may not set \"{}\". Leave it out.", name);
  }
  State state = *state_;
  state.usual.add_variables(variables);
  if (state.with_tools) state.with_tools->add_variables(variables);
  return ChatTemplate(std::move(state));
}

ChatTemplate ChatTemplate::at_time(int64_t now) const {
  State state = *state_;
  state.usual.set_time(now);
  if (state.with_tools) state.with_tools->set_time(now);
  return ChatTemplate(std::move(state));
}

const std::string& ChatTemplate::source() const { return state_->usual.source(); }

bool ChatTemplate::mentions(std::string_view name) const {
  const auto is_in = [&](const BoundTemplate& bound) {
    return bound.source().find(name) != std::string::npos;
  };
  return is_in(state_->usual) || (state_->with_tools && is_in(*state_->with_tools));
}

const std::string& ChatTemplate::end_of_turn() const { return state_->usual.frame().closing; }

std::string ChatTemplate::render(const Json& messages, const Json& tools, bool add_generation_prompt) const {
  return state_->choose(tools).renderer(tools)(prepare_messages(messages), add_generation_prompt);
}

void ChatTemplate::render_for_training(const Json& messages, const Json& tools,
                                       const std::vector<size_t>& trained,
                                       const RenderedChatSink& sink) const {
  const BoundTemplate& chosen = state_->choose(tools);
  write_training_texts(prepare_messages(messages), trained, chosen.renderer(tools), chosen.frame(),
                       chosen.file(), sink);
}

RenderedChat ChatTemplate::render_for_training(const Json& messages, const Json& tools) const {
  RenderedChat only;
  render_for_training(messages, tools, {messages.size() - 1}, [&](const RenderedChat& chat) {
    only = chat;
    return true;
  });
  return only;
}

}  // namespace lathe
