#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "core/options/fields.h"
#include "generate/constraint/options.h"
#include "models/model.h"
#include "ops/sample.h"

namespace lathe {

// Which distribution a reported log-probability belongs to.
enum class LogProbKind : uint8_t {
  raw,       // the model's own, which is what scoring gives
  tempered,  // with the temperature alone
  filtered,  // after the penalties and filters: the one that was sampled from
};

constexpr std::array<std::string_view, 3> kLogProbKinds{"raw", "tempered", "filtered"};
constexpr std::string_view name_of(LogProbKind kind) { return kLogProbKinds[static_cast<size_t>(kind)]; }

struct TokenBias {
  TokenId token;
  float bias;  // added to its logit
};

constexpr int64_t kMaxTokenBiases = 1024;

// Settings left empty follow the model's generation_config.json.
struct Sampling {
  int64_t max_new_tokens = 256;
  std::optional<double> temperature, top_p, min_p, repetition_penalty;
  std::optional<int64_t> top_k;
  double presence_penalty = 0, frequency_penalty = 0;
  std::vector<std::string> stop;
  bool ignore_eos = false;
  uint64_t seed = 0;
  LogProbKind log_probs = LogProbKind::raw;
  bool do_sample = false;    // sample at random even if nothing else calls for it
  int64_t top_logprobs = 0;  // how many of the most probable tokens to report at each position
  int64_t min_tokens = 0;    // no stop token is sampled before this many others
  std::vector<TokenBias> logit_bias;
  ConstraintOptions constraint;
};

void add_sampling_fields(Fields& fields, Sampling& sampling);
// Those, and the options of a call that returns whole samples: how many, and which log-probabilities.
void add_generation_fields(Fields& fields, int64_t& samples, int64_t& batch, Sampling& sampling);

void warn_of_unsupported_defaults(const Model& model);

// The settings as the sampling kernel takes them. Decoding is greedy unless the model, a filter or a request
// for several samples calls for random sampling.
SamplingParams resolve_defaults(const Sampling& sampling, const Model& model, int64_t samples);

}  // namespace lathe
