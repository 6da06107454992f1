#pragma once

#include <span>
#include <string>

#include "core/json_fwd.h"
#include "server/shared_generator.h"

namespace lathe::server {

// A token that is only part of a character is spelt out, as OpenAI does.
std::string spelling(const std::string& bytes);

// Writes the "logprobs" of one choice, a part at a time. `request` must outlive it.
class LogProbWriter {
 public:
  LogProbWriter(const Request& request, bool chat)
      : request_(request), chat_(chat), starts_text_(request.starts_text) {}

  // An object with empty lists, for the calls below to add to.
  Json start() const;
  // `text` is the prompt as it is echoed. Its tokens are listed if they were scored.
  void add_prompt(Json& json, const std::string& text, const PromptResult& result);
  void add_token(Json& json, const Event& event);

 private:
  Json top_of(std::span<const TopLogprob> top) const;
  void add_to_lists(Json& json, const std::string& bytes, float log_prob, Json top) const;

  const Request& request_;
  bool chat_, starts_text_;
  int64_t characters_ = 0;  // of the text so far
};

}  // namespace lathe::server
