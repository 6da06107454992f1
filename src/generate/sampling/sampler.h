#pragma once

#include <array>
#include <span>
#include <vector>

#include "core/token_id.h"
#include "generate/constraint/constraint.h"
#include "ops/sample.h"
#include "runtime/device_context.h"

namespace lathe {

struct SampledToken {
  TokenId token;
  std::array<float, 3> log_probs;  // by LogProbKind
};

struct TopLogprob {
  TokenId token;
  float log_prob;  // raw
};

// Samples tokens on the device, so that logits are downloaded only for top logprobs.
class Sampler {
 public:
  // For up to `capacity` tokens at a time, from sequences of up to `length` tokens.
  Sampler(DeviceContext& device, int64_t capacity, int64_t length, int64_t vocabulary);

  // Queues one token for the sequence `tokens`, of which the first `prompt_length` were given. It copies
  // what `constraint` allows at its current position. If that is nothing, it throws InputError and queues
  // nothing.
  void add(SamplingParams params, std::span<const TokenId> tokens, int64_t prompt_length,
           Constraint* constraint = nullptr);
  // Forgets the queued tokens.
  void clear();
  // Samples the queued tokens and waits for them.
  std::vector<SampledToken> sample(const Tensor& logits);
  // The `count` most likely tokens, in falling order, of the row of logits that `sampled` came from.
  std::vector<TopLogprob> top_logprobs(const Tensor& logits, int64_t row, const SampledToken& sampled,
                                       int64_t count);

 private:
  struct Buffer {
    Backend::Memory memory;
    int64_t bytes = 0;
  };

  void upload(Buffer& buffer, const void* data, int64_t bytes);
  Args<SampleOp> operands(const Tensor& logits, int64_t count, int64_t seen, int64_t masks) const;
  SeenToken& entry_of(TokenId token, int32_t first);

  DeviceContext& device_;
  std::vector<SamplingParams> queued_;
  std::vector<SeenToken> seen_;
  int64_t mask_words_;
  std::vector<uint32_t> masks_, mask_;  // those queued; the one being made
  std::vector<int32_t> index_in_seen_;  // by token; stale unless seen_ agrees
  std::vector<float> row_;
  Buffer device_seen_, device_masks_;
  Backend::Memory device_params_, results_, workspace_;
};

}  // namespace lathe
