#pragma once

#include <exception>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "generate/sampling/sampler.h"
#include "generate/sampling/sampling.h"

namespace lathe {

using RequestId = int64_t;

enum class Finish : uint8_t { running, stop, length };

struct Sample {
  int64_t number = 0;            // among its request's samples
  std::vector<TokenId> ids;      // as sampled, a stop token included
  std::vector<float> log_probs;  // one for each id
  std::string text;              // without the stop token or stop string
  Finish finish = Finish::running;
  std::optional<TokenId> stop_token;
  std::optional<std::string> stop_string;
  std::vector<TopLogprob> top_logprobs;  // at the position of the last id
};

struct PromptResult {
  int64_t cached_tokens = 0;  // found in the prefix cache
  // With Request::score_prompt, these have an entry for each token after the first.
  std::vector<float> log_probs;  // raw
  std::vector<std::vector<TopLogprob>> top_logprobs;
};

struct Request {
  std::vector<TokenId> prompt;
  int64_t index = 0;  // with the seed, the sample's number and the position, it decides each sampled token
  int64_t samples = 1;
  Sampling sampling;
  bool starts_text = false;  // the sample is a text of its own, such as an answer, and not a continuation
  // Called after each token, with the text that it completed. If max_new_tokens is 0, it is called once for
  // each sample, which then has no ids.
  std::function<void(const Sample& sample, std::string_view chunk)> on_token;
  int32_t adapter = 0;  // of the plan; 0 is the model itself
  // Whose vocabulary and stop tokens that adapter has; default: the generator's.
  const Model* model = nullptr;

  std::vector<TokenId> stop_tokens;  // besides the model's; ignore_eos does not apply to them
  // Leaves special tokens out of the text, except those that are listed and those in a stop string.
  bool skip_special_tokens = false;
  std::vector<TokenId> shown_special_tokens;
  bool score_prompt = false;
  // Called once, before the first on_token.
  std::function<void(const PromptResult&)> on_prompt;
  // Called if the request fails, which ends it and no other. Without it, Generator::step() throws the error.
  std::function<void(std::exception_ptr)> on_error;
  // The id of an earlier request whose share of an interactive generator this one uses; 0 for a share of its
  // own.
  RequestId group = 0;
};

struct GeneratorLoad {
  int64_t running = 0, waiting = 0;  // samples
  int64_t pages = 0, held_pages = 0;
  int64_t window_pages = 0, held_window_pages = 0;
  int64_t states = 0, held_states = 0;
  // Since the start:
  int64_t computed_tokens = 0;
  int64_t reused_tokens = 0;  // found in the prefix cache
  int64_t preemptions = 0;
  int64_t drafted_tokens = 0, accepted_tokens = 0;
};

}  // namespace lathe
