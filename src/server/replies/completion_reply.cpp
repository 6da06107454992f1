#include <array>
#include <utility>

#include "server/replies/bodies.h"
#include "server/replies/log_probs.h"
#include "server/replies/reply.h"

namespace lathe::server {
namespace {

class CompletionReply final : public Reply {
 public:
  CompletionReply(Completion given, uint64_t id) : Reply(std::move(given), id) {
    for (const Request& request : completion().requests) {
      for (int64_t i = 0; i < request.samples; ++i) sent_.push_back({LogProbWriter(request, is_chat())});
    }
  }

  std::string whole(std::span<const Event> events) override {
    std::vector<std::vector<const Event*>> by_choice(sent_.size());
    for (const Event& event : events) by_choice[event.choice].push_back(&event);
    Json choices = Json::array();
    for (const auto& own : by_choice) choices.push_back(choice(own));
    Json json = envelope(std::move(choices));
    json["usage"] = usage_object();
    return to_line(json);
  }

  std::string chunks(std::span<const Event> events) override {
    std::string text;
    const auto send = [&](Json entry) {
      text += as_event(to_line(envelope(Json::array({std::move(entry)}))));
    };
    for (const Event& event : events) {
      // Clients expect the role in a chunk of its own.
      if (is_chat() && !sent_[event.choice].is_begun) {
        send({{"index", event.choice},
              {"delta", {{"role", "assistant"}, {"content", ""}}},
              {"logprobs", nullptr},
              {"finish_reason", nullptr}});
      }
      send(choice(std::array{&event}));
    }
    return text;
  }

  std::string closing() override {
    Json last = envelope(Json::array());
    last["usage"] = usage_object();
    return (completion().stream_usage ? as_event(to_line(last)) : "") + as_event("[DONE]");
  }

  std::string failure(const ApiError& error) override { return as_event(error_body(error)); }

 private:
  // What has been sent of a choice.
  struct Sent {
    LogProbWriter log_probs;
    bool is_begun = false;
    int64_t calls = 0;
  };

  bool is_chat() const { return completion().api == Api::chat; }

  Json envelope(Json choices) const {
    const char* chat_object = completion().stream ? "chat.completion.chunk" : "chat.completion";
    Json json = {{"id", name()},
                 {"object", is_chat() ? chat_object : "text_completion"},
                 {"created", created_},
                 {"model", completion().model},
                 {"choices", std::move(choices)}};
    if (completion().log_probs) json["logprobs_kind"] = name_of(request_of(0).sampling.log_probs);
    if (completion().stream_usage) json["usage"] = nullptr;
    return json;
  }

  Json usage_object() const {
    const Usage& used = usage();
    return {{"prompt_tokens", used.prompt},
            {"completion_tokens", used.sampled},
            {"total_tokens", used.prompt + used.sampled},
            {"prompt_tokens_details", {{"cached_tokens", used.cached}}},
            {"completion_tokens_details", {{"reasoning_tokens", used.reasoning}}}};
  }

  // A whole message, or a stream's delta.
  Json message(const ParsedOutput& output, Sent& sent) {
    const bool stream = completion().stream;
    Json json = stream ? Json::object() : Json{{"role", "assistant"}};
    const bool has_other = !output.calls.empty() || (stream && !output.reasoning.empty());
    json["content"] = output.content.empty() && has_other ? Json() : Json(output.content);
    if (!output.reasoning.empty()) json["reasoning_content"] = output.reasoning;
    for (const ToolCall& call : output.calls) {
      Json& entry = json["tool_calls"].emplace_back(Json::object());
      if (stream) entry["index"] = sent.calls;
      entry["id"] = new_id();
      entry["type"] = "function";
      entry["function"] = {{"name", call.name}, {"arguments", call.arguments}};
      ++sent.calls;
    }
    return json;
  }

  // The next `events` of one choice, as an entry of "choices".
  Json choice(std::span<const Event* const> events) {
    const Event& last = *events.back();
    const Request& request = request_of(last.choice);
    Sent& sent = sent_[last.choice];
    const bool opens = !std::exchange(sent.is_begun, true);
    ParsedOutput output;
    Json log_probs = completion().log_probs ? sent.log_probs.start() : Json();
    if (opens && !completion().echoes.empty()) {
      output.content = completion().echoes[request.index];
      if (completion().log_probs) sent.log_probs.add_prompt(log_probs, output.content, *last.prompt);
    }
    std::vector<TokenId> ids;
    for (const Event* event : events) {
      output += read(*event);
      if (event->token) ids.push_back(*event->token);
      if (completion().log_probs) sent.log_probs.add_token(log_probs, *event);
    }

    Json json = {{"index", last.choice}};
    if (is_chat()) {
      json[completion().stream ? "delta" : "message"] = message(output, sent);
    } else {
      json["text"] = std::move(output.content);
    }
    json["logprobs"] = std::move(log_probs);
    json["finish_reason"] = last.finish == Finish::running  ? Json()
                            : last.finish == Finish::length ? Json("length")
                                                            : Json(sent.calls > 0 ? "tool_calls" : "stop");
    if (last.finish == Finish::stop)
      json["stop_reason"] = last.stop_token ? Json(*last.stop_token) : Json(last.stop_string.value_or(""));
    if (completion().token_ids && opens) json["prompt_token_ids"] = request.prompt;
    if (completion().token_ids) json["token_ids"] = ids;
    return json;
  }

  std::vector<Sent> sent_;
};

}  // namespace

std::unique_ptr<Reply> make_completion_reply(Completion completion, uint64_t id) {
  return std::make_unique<CompletionReply>(std::move(completion), id);
}

}  // namespace lathe::server
