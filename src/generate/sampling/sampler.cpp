#include "generate/sampling/sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace lathe {

Sampler::Sampler(DeviceContext& device, int64_t capacity, int64_t length, int64_t vocabulary)
    : device_(device), mask_words_((vocabulary + 31) / 32), mask_(mask_words_), index_in_seen_(vocabulary) {
  Backend& backend = *device.backend;
  const int64_t seen = capacity * std::min(length, vocabulary);
  device_params_ = backend.allocate(capacity * static_cast<int64_t>(sizeof(SamplingParams)));
  device_seen_.bytes = seen * static_cast<int64_t>(sizeof(SeenToken));
  device_masks_.bytes = 4 * mask_words_;
  for (Buffer* buffer : {&device_seen_, &device_masks_}) buffer->memory = backend.allocate(buffer->bytes);
  results_ = backend.allocate(capacity * 16);
  const Args<SampleOp> largest =
      operands(Tensor::dense(results_.get(), capacity, vocabulary), capacity, seen, 1);
  workspace_ = backend.allocate(backend.workspace_bytes(SampleOp{}, as_list<SampleOp, Tensor>(largest), {}));
}

// The results hold all the tokens, then all the log-probabilities, so that one download fetches both.
Args<SampleOp> Sampler::operands(const Tensor& logits, int64_t count, int64_t seen, int64_t masks) const {
  void* results = results_.get();
  return {logits,
          Tensor::dense(device_params_.get(), count, SamplingParams::kWords, DType::i32),
          Tensor::dense(device_seen_.memory.get(), seen, SeenToken::kWords, DType::i32),
          Tensor::dense(device_masks_.memory.get(), masks, mask_words_, DType::i32),
          Tensor::dense(results, count, 1, DType::i32),
          Tensor::dense(static_cast<float*>(results) + count, count, 3)};
}

// Most runs have no masks and no biases, so the room for those grows with need.
void Sampler::upload(Buffer& buffer, const void* data, int64_t bytes) {
  if (bytes > buffer.bytes) buffer = {device_.backend->allocate(2 * bytes), 2 * bytes};
  if (bytes > 0) device_.backend->upload(buffer.memory.get(), data, bytes);
}

// Among the entries from `first` on.
SeenToken& Sampler::entry_of(TokenId token, int32_t first) {
  int32_t& index = index_in_seen_[token];
  if (index < first || index >= std::ssize(seen_) || seen_[index].token != token) {
    index = static_cast<int32_t>(seen_.size());
    seen_.push_back({token});
  }
  return seen_[index];
}

void Sampler::add(SamplingParams params, std::span<const TokenId> tokens, int64_t prompt_length,
                  Constraint* constraint) {
  if (constraint && constraint->fill_mask(mask_)) {
    params.mask = static_cast<int32_t>(std::ssize(masks_) / mask_words_);
    masks_.insert(masks_.end(), mask_.begin(), mask_.end());
  }
  params.seen_begin = static_cast<int32_t>(seen_.size());
  if (params.repetition_penalty != 1 || params.presence_penalty != 0 || params.frequency_penalty != 0) {
    for (int64_t i = 0; i < std::ssize(tokens); ++i) {
      SeenToken& entry = entry_of(tokens[i], params.seen_begin);
      entry.count = std::max(entry.count, 0) + (i >= prompt_length);
    }
  }
  if (constraint) {
    for (const auto& [token, bias] : constraint->biases()) entry_of(token, params.seen_begin).bias += bias;
  }
  params.seen_end = static_cast<int32_t>(seen_.size());
  queued_.push_back(params);
}

void Sampler::clear() {
  queued_.clear();
  seen_.clear();
  masks_.clear();
}

std::vector<SampledToken> Sampler::sample(const Tensor& logits) {
  Backend& backend = *device_.backend;
  const int64_t count = std::ssize(queued_), mask_size = std::ssize(masks_);
  if (count == 0) return {};
  backend.upload(device_params_.get(), queued_.data(), count * static_cast<int64_t>(sizeof(SamplingParams)));
  upload(device_seen_, seen_.data(), std::ssize(seen_) * static_cast<int64_t>(sizeof(SeenToken)));
  upload(device_masks_, masks_.data(), 4 * mask_size);
  const Args<SampleOp> arguments = operands(logits, count, std::ssize(seen_), mask_size / mask_words_);
  clear();
  Trace::record(device_.trace.get(), SampleOp::kName, "",
                [&] { backend.run(SampleOp{}, arguments, {workspace_.get()}); });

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
