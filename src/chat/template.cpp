#include "chat/template.h"

#include <exception>

#include "chat/answer_spans.h"
#include "core/error.h"
#include "core/json.h"
#include "text/jinja/print.h"
#include "text/jinja/template.h"
#include "text/tokenizer/file_names.h"
#include "text/tokenizer/tokenizer_config.h"

namespace lathe {
namespace {

using jinja::List;
using jinja::Value;

Value to_value(const Json& json) {
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_float() || (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX))
    return json.get<double>();
  if (json.is_number()) return json.get<int64_t>();
  if (json.is_string()) return json.get<std::string>();
  if (!json.is_structured()) return nullptr;
  List keys;
  List values;
  for (auto entry = json.begin(); entry != json.end(); ++entry) {
    if (json.is_object()) keys.emplace_back(entry.key());
    values.push_back(to_value(*entry));
  }
  return json.is_object() ? Value::dict(std::move(keys), std::move(values)) : Value(std::move(values));
}

template <class Change>
Value with_arguments(const Value& message, const Change& change) {
  List calls = tool_calls_of(message);
  for (Value& call : calls) {
    const Value function = function_of(call);
    const Value arguments = function.get("arguments");
    if (arguments.is_defined()) call = with_function(call, function.with("arguments", change(arguments)));
  }
  return calls.empty() ? message : message.with("tool_calls", Value(std::move(calls)));
}

// As transformers hands it to a template: no null fields, and reasoning under both of its usual names.
// Arguments become an object, because most templates would encode a string a second time.
Value prepare_message(const Json& json, size_t number) {
  if (!json.is_object() || !json.contains("role") || !json["role"].is_string())
    fail_input("message {} is not an object with a \"role\"", number);
  Value reasoning;
  for (const char* key : {"reasoning", "thinking", "reasoning_content"}) {
    if (json.contains(key) && !json[key].is_null()) reasoning = to_value(json[key]);
  }
  jinja::DictBuilder fields;
  if (reasoning.is_defined()) fields.set("thinking", reasoning);
  for (const auto& [key, field] : json.items()) {
    if (!field.is_null()) fields.set(key, to_value(field));
  }
  if (reasoning.is_defined()) fields.set("reasoning_content", reasoning);
  const Value message = fields.build();
  for (const Value& call : tool_calls_of(message)) {
    if (!call.is_dict()) fail_input("message {} has a tool call that is not an object", number);
  }
  return with_arguments(message, [&](const Value& arguments) {
    if (!arguments.is_string()) return arguments;
    if (!arguments.is_true()) return Value::dict({}, {});
    return to_value(
        parse_json(arguments.string(), fmt::format("the tool-call arguments of message {}", number)));
  });
}

List prepare_messages(const Json& messages) {
  if (!messages.is_array() || messages.empty()) fail_input("a chat must be an array of at least one message");
  List prepared;
  for (const Json& message : messages) prepared.push_back(prepare_message(message, prepared.size() + 1));
  return prepared;
}

// Templates disagree on how a message says that it has no content, and a few take arguments only as text.
List restated(List messages, const Value& no_content, bool arguments_as_text) {
  for (Value& message : messages) {
    if (!message.get("content").is_defined()) message = message.with("content", no_content);
    if (arguments_as_text)
      message = with_arguments(message, [](const Value& arguments) { return jinja::to_json(arguments); });
  }
  return messages;
}

struct Rendering {
  List messages;  // in the form that the template took
  std::string text;
};

// Tries transformers' form of the messages first. If every form fails, it reports that first error.
Rendering render_in_any_form(const RenderChat& render, const List& messages, bool add_generation_prompt) {
  std::exception_ptr first_fault;
  std::vector<List> tried;
  for (const Value& no_content : {Value(), Value(nullptr), Value("")}) {
    for (const bool arguments_as_text : {false, true}) {
      List form = restated(messages, no_content, arguments_as_text);
      if (std::find(tried.begin(), tried.end(), form) != tried.end()) continue;
      try {
        std::string text = render(form, add_generation_prompt);
        return {std::move(form), std::move(text)};
      } catch (const InputError&) {
        if (!first_fault) first_fault = std::current_exception();
        tried.push_back(std::move(form));
      }
    }
  }
  std::rethrow_exception(first_fault);
}

class BoundTemplate {
 public:
  BoundTemplate(const std::string& source, const Json& variables, const std::string& file)
      : source_(source), template_(source, file) {
    variables_.set("documents", nullptr);
    for (const auto& [name, value] : variables.items()) variables_.set(name, to_value(value));
    const Value* eos = variables_.find("eos_token");
    frame_ = AnswerFrame::probe(renderer(nullptr), eos != nullptr && eos->is_string() ? eos->string() : "");
  }

  const std::string& source() const { return source_; }

  // Every rendering sees the same time, so that they can be compared.
  RenderChat renderer(const Json& tools) const {
    if (!tools.is_null() && !tools.is_array())
      fail_input("\"tools\" must be an array, not {}", tools.type_name());
    return [this, tools = to_value(tools), now = std::time(nullptr)](const List& messages,
                                                                     bool add_generation_prompt) {
      jinja::DictBuilder variables = variables_;
      variables.set("messages", Value(messages));
      variables.set("tools", tools);
      variables.set("add_generation_prompt", add_generation_prompt);
      return template_.render(std::move(variables), now);
    };
  }

  RenderedChat render_for_training(const List& messages, const Json& tools) const {
    const RenderChat render = renderer(tools);
    Rendering whole = render_in_any_form(render, messages, false);
    std::vector<TextSpan> answers =
        find_answers(whole.text, whole.messages, render, frame_, template_.file());
    return {std::move(whole.text), std::move(answers)};
  }

 private:
  std::string source_;
  jinja::Template template_;
  jinja::DictBuilder variables_;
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

const std::string& ChatTemplate::source() const { return state_->usual.source(); }

std::string ChatTemplate::render(const Json& messages, const Json& tools, bool add_generation_prompt) const {
  return render_in_any_form(state_->choose(tools).renderer(tools), prepare_messages(messages),
                            add_generation_prompt)
      .text;
}

RenderedChat ChatTemplate::render_for_training(const Json& messages, const Json& tools) const {
  return state_->choose(tools).render_for_training(prepare_messages(messages), tools);
}

}  // namespace lathe
