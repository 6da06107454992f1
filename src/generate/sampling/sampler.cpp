#include "generate/sampling/sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace lathe {
namespace {

// `results` holds all the tokens, then all the log-probabilities, so that one download fetches both.
Args<SampleOp> operands(const Tensor& logits, void* params, int64_t count, void* seen, int64_t seen_count,
                        void* results) {
  return {logits, Tensor::dense(params, count, SamplingParams::kWords, DType::i32),
          Tensor::dense(seen, seen_count, 2, DType::i32), Tensor::dense(results, count, 1, DType::i32),
          Tensor::dense(static_cast<float*>(results) + count, count, 3)};
}

}  // namespace

Sampler::Sampler(DeviceContext& device, int64_t capacity, int64_t length, int64_t vocabulary)
    : device_(device), index_in_seen_(vocabulary) {
  Backend& backend = *device.backend;
  const int64_t seen = capacity * std::min(length, vocabulary);
  device_params_ = backend.allocate(capacity * static_cast<int64_t>(sizeof(SamplingParams)));
  device_seen_ = backend.allocate(seen * 8);
  results_ = backend.allocate(capacity * 16);
  const Args<SampleOp> largest =
      operands(Tensor::dense(results_.get(), capacity, vocabulary), device_params_.get(), capacity,
               device_seen_.get(), seen, results_.get());
  workspace_ = backend.allocate(backend.workspace_bytes(SampleOp{}, as_list<SampleOp, Tensor>(largest), {}));
}

void Sampler::add(SamplingParams params, std::span<const TokenId> tokens, int64_t prompt_length) {
  params.seen_begin = static_cast<int32_t>(seen_.size());
  if (params.repetition_penalty != 1 || params.presence_penalty != 0 || params.frequency_penalty != 0) {
    for (int64_t i = 0; i < std::ssize(tokens); ++i) {
      int32_t& index = index_in_seen_[tokens[i]];
      if (index < params.seen_begin || index >= std::ssize(seen_) || seen_[index][0] != tokens[i]) {
        index = static_cast<int32_t>(seen_.size());
        seen_.push_back({tokens[i], 0});
      }
      seen_[index][1] += i >= prompt_length;
    }
  }
  params.seen_end = static_cast<int32_t>(seen_.size());
  queued_.push_back(params);
}

std::vector<SampledToken> Sampler::sample(const Tensor& logits) {
  Backend& backend = *device_.backend;
  const int64_t count = std::ssize(queued_);
  if (count == 0) return {};
  backend.upload(device_params_.get(), queued_.data(), count * static_cast<int64_t>(sizeof(SamplingParams)));
  backend.upload(device_seen_.get(), seen_.data(), std::ssize(seen_) * 8);
  Trace::record(device_.trace.get(), SampleOp::kName, "", [&] {
    backend.run(
        SampleOp{},
        operands(logits, device_params_.get(), count, device_seen_.get(), std::ssize(seen_), results_.get()),
        {workspace_.get()});
  });
  queued_.clear();
  seen_.clear();

  std::vector<float> words(4 * count);
  backend.download(words.data(), results_.get(), 16 * count);
  std::vector<SampledToken> sampled(count);
  for (int64_t i = 0; i < count; ++i) {
    sampled[i].token = std::bit_cast<TokenId>(words[i]);
    std::copy_n(&words[count + 3 * i], 3, sampled[i].log_probs.begin());
  }
  return sampled;
}

std::vector<TopLogprob> Sampler::top_logprobs(const Tensor& logits, int64_t row, const SampledToken& sampled,
                                              int64_t count) {
  if (count == 0 || std::isnan(sampled.log_probs[0])) return {};
  row_.resize(logits.cols);
  device_.backend->download(row_.data(), logits.address(row, 0), 4 * logits.cols);
  std::vector<TopLogprob> best;
  for (TokenId token = 0; token < logits.cols; ++token) {
    // Log-probabilities differ as their logits do, so the sampled token's gives all the others.
    const float log_prob = row_[token] - row_[sampled.token] + sampled.log_probs[0];
    if (std::ssize(best) == count) {
      if (log_prob <= best.back().log_prob) continue;
      best.pop_back();
    }
    const auto is_less_likely = [&](const TopLogprob& other) { return other.log_prob < log_prob; };
    best.insert(std::find_if(best.begin(), best.end(), is_less_likely), {token, log_prob});
  }
  return best;
}

}  // namespace lathe
