#pragma once

#include <array>
#include <span>
#include <vector>

#include "core/token_id.h"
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

// Draws tokens on the device, so that logits travel to the host only for alternatives.
class Sampler {
 public:
  // For up to `draws` at a time, from sequences of up to `length` tokens.
  Sampler(DeviceContext& device, int64_t draws, int64_t length, int64_t vocabulary);

  // Queues a draw for the sequence `tokens`, of which the first `prompt_length` were given.
  void add(SamplingParams draw, std::span<const TokenId> tokens, int64_t prompt_length);
  // Makes the queued draws and waits for them.
  std::vector<SampledToken> draw(const Tensor& logits);
  // The `count` likeliest tokens, in falling order, of the row of logits that `drawn` came from.
  std::vector<TopLogprob> likeliest(const Tensor& logits, int64_t row, const SampledToken& drawn,
                                    int64_t count);

 private:
  DeviceContext& device_;
  std::vector<SamplingParams> draws_;
  std::vector<std::array<int32_t, 2>> seen_;
  std::vector<int32_t> place_in_seen_;  // by token; left over from earlier draws unless seen_ agrees
  std::vector<float> row_;
  Backend::Memory device_draws_, device_seen_, results_, workspace_;
};

}  // namespace lathe
