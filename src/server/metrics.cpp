#include "server/metrics.h"

#include <fmt/format.h>

namespace lathe::server {

void Histogram::add(double seconds) {
  for (size_t i = 0; i < kBounds.size(); ++i) within_[i] += seconds <= kBounds[i];
  ++count_;
  sum_ += seconds;
}

std::string Histogram::lines(std::string_view name) const {
  std::string text;
  for (size_t i = 0; i < kBounds.size(); ++i)
    text += fmt::format("{}_bucket{{le=\"{}\"}} {}\n", name, kBounds[i], within_[i]);
  return text +
         fmt::format("{0}_bucket{{le=\"+Inf\"}} {1}\n{0}_sum {2}\n{0}_count {1}\n", name, count_, sum_);
}

std::string Metrics::text() const {
  std::string text;
  const auto head = [&](std::string_view name, const char* type, const char* help) {
    text += fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", name, help, type);
  };
  const auto number = [&](std::string_view name, int64_t value, const char* help) {
    head(name, name.ends_with("_total") ? "counter" : "gauge", help);
    text += fmt::format("{} {}\n", name, value);
  };
  const auto histogram = [&](std::string_view name, const Histogram& values, const char* help) {
    head(name, "histogram", help);
    text += values.lines(name);
  };

  head("lathe_requests_total", "counter", "Answers to calls under /v1, by status.");
  for (const auto& [status, count] : answers)
    text += fmt::format("lathe_requests_total{{status=\"{}\"}} {}\n", status, count);
  number("lathe_requests_cancelled_total", cancelled_requests, "Requests whose client hung up.");
  number("lathe_requests_held", held_requests, "Requests that run or wait.");
  number("lathe_samples_running", load.running, "Samples in the batch.");
  number("lathe_samples_waiting", load.waiting, "Samples that wait for a batch slot or for pages.");
  number("lathe_prompt_tokens_total", prompt_tokens, "Tokens in accepted prompts.");
  number("lathe_generated_tokens_total", generated_tokens, "Tokens sampled.");
  number("lathe_computed_tokens_total", load.computed_tokens, "Tokens run through the model.");
  number("lathe_reused_tokens_total", load.reused_tokens, "Tokens found in the KV cache.");
  number("lathe_drafted_tokens_total", load.drafted_tokens, "Tokens that drafts proposed.");
  number("lathe_accepted_tokens_total", load.accepted_tokens, "Those that the model accepted.");
  number("lathe_preemptions_total", load.preemptions, "Samples set aside for lack of pages.");
  number("lathe_kv_pages", load.pages, "Pages in the KV cache.");
  number("lathe_kv_pages_used", load.held_pages, "Pages that running samples hold.");
  number("lathe_window_pages", load.window_pages, "Pages in the cache of sliding layers.");
  number("lathe_window_pages_used", load.held_window_pages, "Those that running samples hold.");
  number("lathe_state_slots", load.states, "Slots in the cache of recurrent layers.");
  number("lathe_state_slots_used", load.held_states, "Those that running samples hold.");
  histogram("lathe_first_token_seconds", first_token, "From accepting a request to its first token.");
  histogram("lathe_request_seconds", duration, "From accepting a request to its last token.");
  return text;
}

}  // namespace lathe::server
