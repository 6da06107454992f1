#include "server/replies/reply.h"

#include <algorithm>
#include <ctime>
#include <utility>

#include "core/random.h"

namespace lathe::server {

Reply::Reply(Completion completion, uint64_t id)
    : created_(std::time(nullptr)),
      completion_(std::move(completion)),
      id_(id),
      is_begun_(completion_.requests.size()) {
  for (const Request& request : completion_.requests) usage_.prompt += std::ssize(request.prompt);
  if (completion_.api == Api::text) return;
  const Request& request = completion_.requests.front();
  const TextFormat& text = request.model->text;
  const std::string prompt = text.tokenizer->decode(request.prompt);
  uncounted_.resize(request.samples);
  parsers_.reserve(request.samples);
  for (int64_t i = 0; i < request.samples; ++i)
    parsers_.emplace_back(OutputFormat::of(text), request.sampling.constraint.tools, prompt);
}

std::string Reply::name() const {
  const Api api = completion_.api;
  return fmt::format("{}{:016x}", api == Api::text ? "cmpl-" : api == Api::chat ? "chatcmpl-" : "resp_", id_);
}

const Request& Reply::request_of(int64_t choice) const {
  return completion_.requests[choice / completion_.requests.front().samples];
}

ParsedOutput Reply::read(const Event& event) {
  const int64_t prompt = request_of(event.choice).index;
  if (!is_begun_[prompt]) usage_.cached += event.prompt->cached_tokens;
  is_begun_[prompt] = true;
  usage_.sampled += event.token.has_value();
  if (parsers_.empty()) return {.content = event.text};
  ParsedOutput output = parsers_[event.choice].push(event.text);
  if (event.finish != Finish::running) output += parsers_[event.choice].finish();
  int64_t& uncounted = uncounted_[event.choice] += event.token.has_value();
  if (!output.reasoning.empty()) usage_.reasoning += uncounted;
  if (!output.empty()) uncounted = 0;
  return output;
}

std::string Reply::new_id() {
  constexpr std::string_view kLetters = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
  std::string id;
  for (uint64_t bits = random_bits(id_, ids_given_++); id.size() < 9; bits /= kLetters.size())
    id += kLetters[bits % kLetters.size()];
  return id;
}

}  // namespace lathe::server
