#include "server/reply.h"

#include <algorithm>
#include <ctime>

#include "core/json.h"
#include "text/utf8.h"

namespace lathe::server {
namespace {

Json or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

// JSON has no infinity. OpenAI writes this for a token that is all but impossible.
float finite(float log_prob) { return std::max(log_prob, -9999.0f); }

// A token that is only part of a character is spelt out, as OpenAI does.
std::string spelling(const std::string& bytes) {
  if (!find_invalid_utf8(bytes)) return bytes;
  std::string text = "bytes:";
  for (const unsigned char byte : bytes) text += fmt::format("\\x{:02x}", byte);
  return text;
}

Json token_entry(const std::string& bytes, float log_prob) {
  return {{"token", spelling(bytes)},
          {"logprob", finite(log_prob)},
          {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
}

Json model_entry(const Catalog& catalog, int32_t adapter, int64_t created) {
  return {{"id", catalog.served[adapter].name},
          {"object", "model"},
          {"created", created},
          {"owned_by", "lathe"},
          {"parent", adapter == 0 ? Json() : Json(catalog.served.front().name)},
          {"max_model_len", catalog.context}};
}

}  // namespace

std::string error_body(const ApiError& error) {
  const char* type = error.status >= 500   ? "server_error"
                     : error.status == 429 ? "rate_limit_error"
                                           : "invalid_request_error";
  return to_line({{"error",
                   {{"message", error.what()},
                    {"type", type},
                    {"param", or_null(error.param)},
                    {"code", or_null(error.code)}}}});
}

std::string model_body(const Catalog& catalog, int32_t adapter, int64_t created) {
  return to_line(model_entry(catalog, adapter, created));
}

std::string models_body(const Catalog& catalog, int64_t created) {
  Json models = Json::array();
  for (int32_t i = 0; i < std::ssize(catalog.served); ++i) models.push_back(model_entry(catalog, i, created));
  return to_line({{"object", "list"}, {"data", models}});
}

std::string as_event(std::string_view data) { return fmt::format("data: {}\n\n", data); }

Reply::Reply(Completion completion, const Tokenizer& tokenizer, uint64_t id)
    : completion_(std::move(completion)),
      tokenizer_(tokenizer),
      id_(fmt::format("{}-{:016x}", completion_.chat ? "chatcmpl" : "cmpl", id)),
      created_(std::time(nullptr)),
      sent_(completion_.requests.size() * completion_.requests.front().samples) {}

const Request& Reply::request_of(int64_t choice) const {
  return completion_.requests[choice / completion_.requests.front().samples];
}

Json Reply::envelope(Json choices) const {
  const char* chat_object = completion_.stream ? "chat.completion.chunk" : "chat.completion";
  Json json = {{"id", id_},
               {"object", completion_.chat ? chat_object : "text_completion"},
               {"created", created_},
               {"model", completion_.model},
               {"choices", std::move(choices)}};
  if (completion_.log_probs) json["logprobs_kind"] = name_of(request_of(0).sampling.log_probs);
  if (completion_.stream_usage) json["usage"] = nullptr;
  return json;
}

Json Reply::usage() const {
  int64_t prompt = 0, sampled = 0;
  for (const Request& request : completion_.requests) prompt += std::ssize(request.prompt);
  for (const Sent& sent : sent_) sampled += sent.tokens;
  return {{"prompt_tokens", prompt}, {"completion_tokens", sampled}, {"total_tokens", prompt + sampled}};
}

Json Reply::log_probs(std::span<const Event* const> events) {
  if (!completion_.log_probs) return nullptr;
  Sent& sent = sent_[events.front()->choice];
  bool starts_text = request_of(0).starts_text && sent.tokens == 0;
  Json json = Json::object();
  for (const Event* event : events) {
    const std::string bytes = tokenizer_.token_bytes(event->token, starts_text);
    Json top = completion_.chat ? Json::array() : Json::object();
    for (const TopLogprob& other : event->top_logprobs) {
      const std::string theirs = tokenizer_.token_bytes(other.token, starts_text);
      if (completion_.chat) {
        top.push_back(token_entry(theirs, other.log_prob));
      } else {
        top.emplace(spelling(theirs), finite(other.log_prob));
      }
    }
    starts_text = false;
    if (completion_.chat) {
      json["content"].emplace_back(token_entry(bytes, event->log_prob))["top_logprobs"] = std::move(top);
      continue;
    }
    top[spelling(bytes)] = finite(event->log_prob);
    json["tokens"].push_back(spelling(bytes));
    json["token_logprobs"].push_back(finite(event->log_prob));
    json["top_logprobs"].push_back(std::move(top));
    json["text_offset"].push_back(sent.characters);
    sent.characters += std::ssize(bytes) - std::count_if(bytes.begin(), bytes.end(), is_continuation_byte);
  }
  return json;
}

// The next `events` of one choice, as an entry of "choices".
Json Reply::choice(int64_t index, std::span<const Event* const> events) {
  const Request& request = request_of(index);
  const bool opens = sent_[index].tokens == 0;
  std::string text = opens && !completion_.echoes.empty() ? completion_.echoes[request.index] : "";
  std::vector<TokenId> ids;
  for (const Event* event : events) {
    text += event->text;
    ids.push_back(event->token);
  }
  Json json = {{"index", index}};
  if (!completion_.chat) {
    json["text"] = text;
  } else if (completion_.stream) {
    json["delta"] = {{"content", text}};
  } else {
    json["message"] = {{"role", "assistant"}, {"content", text}};
  }
  json["logprobs"] = log_probs(events);
  const Event& last = *events.back();
  json["finish_reason"] =
      last.finish == Finish::running ? Json() : Json(last.finish == Finish::stop ? "stop" : "length");
  if (last.finish == Finish::stop)
    json["stop_reason"] = last.stop_token ? Json(*last.stop_token) : Json(last.stop_string.value_or(""));
  if (completion_.token_ids && opens) json["prompt_token_ids"] = request.prompt;
  if (completion_.token_ids) json["token_ids"] = ids;
  sent_[index].tokens += std::ssize(events);
  return json;
}

std::string Reply::whole(std::span<const Event> events) {
  std::vector<std::vector<const Event*>> by_choice(sent_.size());
  for (const Event& event : events) by_choice[event.choice].push_back(&event);
  Json choices = Json::array();
  for (int64_t i = 0; i < std::ssize(by_choice); ++i) choices.push_back(choice(i, by_choice[i]));
  Json json = envelope(std::move(choices));
  json["usage"] = usage();
  return to_line(json);
}

std::string Reply::chunks(std::span<const Event> events) {
  std::string text;
  const auto send = [&](Json entry) { text += as_event(to_line(envelope(Json::array({std::move(entry)})))); };
  for (const Event& event : events) {
    // Clients expect the role in a chunk of its own.
    if (completion_.chat && sent_[event.choice].tokens == 0) {
      send({{"index", event.choice},
            {"delta", {{"role", "assistant"}, {"content", ""}}},
            {"logprobs", nullptr},
            {"finish_reason", nullptr}});
    }
    send(choice(event.choice, std::array{&event}));
  }
  return text;
}

std::string Reply::closing() const {
  Json last = envelope(Json::array());
  last["usage"] = usage();
  return (completion_.stream_usage ? as_event(to_line(last)) : "") + as_event("[DONE]");
}

}  // namespace lathe::server
