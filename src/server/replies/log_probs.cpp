#include "server/replies/log_probs.h"

#include <algorithm>

#include "core/json.h"
#include "text/utf8.h"

namespace lathe::server {
namespace {

// JSON has no infinity. OpenAI writes this for a token that is all but impossible.
float finite(float log_prob) { return std::max(log_prob, -9999.0f); }

Json token_entry(const std::string& bytes, float log_prob) {
  return {{"token", spelling(bytes)},
          {"logprob", finite(log_prob)},
          {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
}

int64_t count_characters(std::string_view bytes) {
  return std::ssize(bytes) - std::count_if(bytes.begin(), bytes.end(), is_continuation_byte);
}

// How much of `rest` a token stands for. The tokenizer may have added the token, or a space before it.
size_t bytes_in_text(std::string_view token, bool is_special, std::string_view rest) {
  if (is_special && !rest.starts_with(token)) return 0;
  if (token.starts_with(' ') && !rest.starts_with(' ')) token.remove_prefix(1);
  return std::min(token.size(), rest.size());
}

}  // namespace

std::string spelling(const std::string& bytes) {
  if (!find_invalid_utf8(bytes)) return bytes;
  std::string text = "bytes:";
  for (const unsigned char byte : bytes) text += fmt::format("\\x{:02x}", byte);
  return text;
}

Json LogProbWriter::start() const {
  Json json = Json::object();
  if (chat_) {
    json["content"] = Json::array();
  } else {
    for (const char* key : {"tokens", "token_logprobs", "top_logprobs", "text_offset"})
      json[key] = Json::array();
  }
  return json;
}

Json LogProbWriter::top_of(std::span<const TopLogprob> top) const {
  Json json = chat_ ? Json::array() : Json::object();
  for (const TopLogprob& other : top) {
    const std::string bytes = request_.model->text.tokenizer->token_bytes(other.token, starts_text_);
    if (chat_) {
      json.push_back(token_entry(bytes, other.log_prob));
    } else {
      json.emplace(spelling(bytes), finite(other.log_prob));
    }
  }
  return json;
}

// With a null `top`, the token has no log-probability.
void LogProbWriter::add_to_lists(Json& json, const std::string& bytes, float log_prob, Json top) const {
  json["tokens"].push_back(spelling(bytes));
  json["token_logprobs"].push_back(top.is_null() ? Json() : Json(finite(log_prob)));
  // A likelier token with the same spelling stays, or harnesses would take this one for the greedy choice.
  if (!top.is_null()) top.emplace(spelling(bytes), finite(log_prob));
  json["top_logprobs"].push_back(std::move(top));
  json["text_offset"].push_back(characters_);
}

void LogProbWriter::add_prompt(Json& json, const std::string& text, const PromptResult& result) {
  const Tokenizer& tokenizer = *request_.model->text.tokenizer;
  std::string_view rest = text;
  for (size_t i = 0; i < request_.prompt.size(); ++i) {
    const std::string bytes = tokenizer.token_bytes(request_.prompt[i], false);
    if (i == 0) {
      add_to_lists(json, bytes, 0, nullptr);
    } else {
      add_to_lists(json, bytes, result.log_probs[i - 1],
                   result.top_logprobs.empty() ? Json::object() : top_of(result.top_logprobs[i - 1]));
    }
    const size_t size = bytes_in_text(bytes, tokenizer.is_special(request_.prompt[i]), rest);
    characters_ += count_characters(rest.substr(0, size));
    rest.remove_prefix(size);
  }
  characters_ += count_characters(rest);
}

void LogProbWriter::add_token(Json& json, const Event& event) {
  if (!event.token) return;
  const Tokenizer& tokenizer = *request_.model->text.tokenizer;
  const std::string bytes = tokenizer.token_bytes(*event.token, starts_text_);
  if (chat_) {
    json["content"].emplace_back(token_entry(bytes, event.log_prob))["top_logprobs"] =
        top_of(event.top_logprobs);
  } else {
    add_to_lists(json, bytes, event.log_prob, top_of(event.top_logprobs));
  }
  starts_text_ = false;
  if (!request_.skip_special_tokens || !tokenizer.is_special(*event.token))
    characters_ += count_characters(bytes);
}

}  // namespace lathe::server
