#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "generate/constraint/constraint.h"
#include "generate/draft/state.h"
#include "generate/request.h"
#include "generate/sampling/sample_text.h"
#include "runtime/cache/kv_cache.h"

namespace lathe {

// What the samples of a submitted request share.
struct ActiveRequest : Request {
  RequestId id = 0;
  SamplingParams params;
  PromptResult result;
  bool was_admitted = false, is_prompt_reported = false;
  bool is_cancelled = false;

  bool is_stop_token(TokenId token) const;
};

// One sample in the making. Until its prompt is prefilled, it also stands for the samples that will fork from
// it. A copy is such a fork.
struct SampleJob {
  std::shared_ptr<ActiveRequest> request;
  int64_t copies;               // the samples that it stands for, itself included
  std::vector<TokenId> tokens;  // the prompt and the sample
  KvCache::Sequence sequence;   // a prefix of `tokens`, between steps
  SampleText text;
  Constraint constraint;
  Sample sample;
  DraftState draft;
  bool has_text = false;
  int64_t cached = 0;  // while it waits: the tokens that the prefix cache had when it last looked
  int64_t chunk = 0;   // the tokens that it writes in this step

  int64_t length() const { return std::ssize(tokens); }
  int64_t unwritten() const { return length() - sequence.length(); }
  bool has_ended() const { return request->is_cancelled || sample.finish != Finish::running; }
  // Tokens from this index on need logits, so the prefix cache cannot stand in for them.
  int64_t first_scored() const {
    return request->score_prompt && !request->is_prompt_reported ? std::ssize(request->result.log_probs)
                                                                 : length() - 1;
  }
  // The rows of logits that writing the next `count` tokens gives.
  int64_t logit_rows(int64_t count) const {
    return std::clamp<int64_t>(sequence.length() + count - first_scored(), 0, count);
  }

  // How to sample the token at `position`. It depends on nothing else that the generator does.
  SamplingParams params_at(int64_t position, int64_t row) const;
  // Adds a token to the sample, which may finish it, and returns the text that it completed.
  std::string append(const SampledToken& sampled, int64_t longest_sequence);
  // Gives up its pages, in the draft model's cache too.
  void release();
};

}  // namespace lathe
