#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "models/model.h"
#include "ops/sample.h"

namespace lathe {

// Which distribution a reported log-probability belongs to.
enum class LogProbKind : uint8_t {
  raw,       // the model's own, which is what scoring gives
  tempered,  // with the temperature alone
  filtered,  // the one that was drawn from
};

constexpr std::array<std::string_view, 3> kLogProbKinds{"raw", "tempered", "filtered"};
constexpr std::string_view name_of(LogProbKind kind) { return kLogProbKinds[static_cast<size_t>(kind)]; }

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
  bool draws = false;        // even if nothing else calls for it
  int64_t top_logprobs = 0;  // how many of the likeliest tokens to report at each position
};

void warn_of_unsupported_defaults(const Model& model);

// The settings as the sampling kernel takes them. Decoding is greedy unless the model, a filter or a request
// for several samples calls for drawing.
SamplingParams resolve_defaults(const Sampling& sampling, const Model& model, int64_t samples);

}  // namespace lathe
