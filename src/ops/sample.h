#pragma once

#include <cstdint>
#include <string_view>

#include "ops/operands.h"

namespace lathe {

// One row of SampleOp's `seen`.
struct SeenToken {
  int32_t token = 0;
  // How often it was sampled. At 0 it is in the prompt, and only the repetition penalty touches it. At -1 no
  // penalty does.
  int32_t count = -1;
  float bias = 0;

  static constexpr int64_t kWords = 3;
};
static_assert(sizeof(SeenToken) == 4 * SeenToken::kWords);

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
  int32_t seen_begin = 0;  // the rows of `seen` that apply
  int32_t seen_end = 0;
  int32_t mask = -1;  // the row of `masks` that applies, if any

  static constexpr int64_t kWords = 12;

  constexpr bool changes_logits() const { return seen_end > seen_begin || mask >= 0; }

  constexpr float adjusted(float logit, const SeenToken& seen) const {
    logit += seen.bias;
    const int32_t count = seen.count;
    if (count < 0) return logit;
    logit = logit > 0 ? logit / repetition_penalty : logit * repetition_penalty;
    return count > 0 ? logit - presence_penalty - frequency_penalty * static_cast<float>(count) : logit;
  }
};
static_assert(sizeof(SamplingParams) == 4 * SamplingParams::kWords);

// Samples tokens from f32 logits. In order: biases, penalties, the mask, temperature, top-k, top-p (the
// fewest tokens whose mass reaches it), min-p. A token that ties with one that is kept is kept too. The
// choice is the first token, in vocabulary order, at which the cumulative probability passes `uniform`.
//   params      i32 [n, SamplingParams::kWords], the parameters of each token to sample
//   seen        i32 [any, SeenToken::kWords], distinct tokens with their counts and biases
//   masks       i32 [any, at least vocabulary / 32]; bit t % 32 of word t / 32 allows token t, and one is set
//   tokens      [n, 1]
//   log_probs   f32 [n, 3]: under the raw logits, with the temperature alone, and as sampled. The last two
//               are 0 when greedy.
struct SampleOp {
  static constexpr std::string_view kName = "sample";
  template <class T>
  struct Operands {
    Read<T> logits, params, seen, masks;
    Written<T> tokens, log_probs;
  };
};

}  // namespace lathe
