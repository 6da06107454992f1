#pragma once

#include <cstdint>
#include <string_view>

#include "ops/operands.h"

namespace lathe {

// One row of SampleOp's `params`.
struct SamplingParams {
  int32_t row = 0;  // of the logits
  float uniform = 0;
  float temperature = 1;  // 0 takes the first of the largest logits
  int32_t top_k = 0;
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  int32_t seen_begin = 0;  // the rows of `seen` that the penalties apply to
  int32_t seen_end = 0;

  static constexpr int64_t kWords = 11;

  // A token of the prompt has count 0: only the repetition penalty touches it.
  constexpr float penalised(float logit, int32_t count) const {
    logit = logit > 0 ? logit / repetition_penalty : logit * repetition_penalty;
    return count > 0 ? logit - presence_penalty - frequency_penalty * static_cast<float>(count) : logit;
  }
};
static_assert(sizeof(SamplingParams) == 4 * SamplingParams::kWords);

// Samples tokens from f32 logits. In order: penalties, temperature, top-k, top-p (the fewest tokens whose
// mass reaches it), min-p. A token that ties with one that is kept is kept too. The choice is the first
// token, in vocabulary order, at which the cumulative probability passes `uniform`.
//   params      i32 [n, SamplingParams::kWords], the parameters of each token to sample
//   seen        [any, 2], distinct (token, count) pairs for the penalties
//   tokens      [n, 1]
//   log_probs   f32 [n, 3]: under the raw logits, with the temperature alone, and as sampled. The last two
//   are 0
//               when greedy.
struct SampleOp {
  static constexpr std::string_view kName = "sample";
  template <class T>
  struct Operands {
    Read<T> logits, params, seen;
    Written<T> tokens, log_probs;
  };
};

}  // namespace lathe
