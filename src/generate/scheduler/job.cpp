#include "generate/scheduler/job.h"

#include <algorithm>
#include <utility>

#include "core/random.h"

namespace lathe {
namespace {

bool is_among(const std::vector<TokenId>& tokens, TokenId token) {
  return std::find(tokens.begin(), tokens.end(), token) != tokens.end();
}

bool is_left_out_of_text(const Request& request, const Tokenizer& tokenizer, TokenId token) {
  if (!request.skip_special_tokens || !tokenizer.is_special(token) ||
      is_among(request.shown_special_tokens, token))
    return false;
  const std::string bytes = tokenizer.token_bytes(token, false);
  return std::none_of(request.sampling.stop.begin(), request.sampling.stop.end(),
                      [&](const std::string& stop) { return stop.find(bytes) != std::string::npos; });
}

}  // namespace

bool ActiveRequest::is_stop_token(TokenId token) const {
  return is_among(stop_tokens, token) || (!sampling.ignore_eos && is_among(model->stop_tokens, token));
}

SamplingParams SampleJob::params_at(int64_t position, int64_t row) const {
  SamplingParams params = request->params;
  params.row = static_cast<int32_t>(row);
  const uint64_t bits = random_bits(request->sampling.seed, request->index, sample.number, position);
  params.uniform = static_cast<float>(bits >> 40) * 0x1p-24f;
  return params;
}

std::string SampleJob::append(const SampledToken& sampled, int64_t longest_sequence) {
  sample.ids.push_back(sampled.token);
  sample.log_probs.push_back(sampled.log_probs[static_cast<size_t>(request->sampling.log_probs)]);

  std::string piece;
  const Tokenizer* tokenizer = request->model->text.tokenizer.get();
  if (request->is_stop_token(sampled.token)) {
    sample.stop_token = sampled.token;
  } else if (tokenizer && !is_left_out_of_text(*request, *tokenizer, sampled.token)) {
    const bool is_first = !std::exchange(has_text, true);
    piece = text.push(tokenizer->token_bytes(sampled.token, request->starts_text && is_first));
    sample.stop_string = text.stopped_by();
  }
  if (sample.stop_token || sample.stop_string) {
    sample.finish = Finish::stop;
  } else if (std::ssize(sample.ids) >= request->sampling.max_new_tokens ||
             std::ssize(request->prompt) + std::ssize(sample.ids) > longest_sequence) {
    sample.finish = Finish::length;
  }
  if (sample.finish != Finish::running) piece += text.flush();
  sample.text += piece;
  return piece;
}

void SampleJob::release() {
  cached = sequence.length();
  sequence.truncate(0);
  draft.cache.reset();
}

}  // namespace lathe
