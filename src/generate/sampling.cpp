#include "generate/sampling.h"

#include "core/error.h"
#include "core/progress.h"

namespace lathe {

namespace {

Config generation_config(const Model& model) {
  return {*model.generation_config, model.name + "/generation_config.json"};
}

}  // namespace

void warn_of_unsupported_defaults(const Model& model) {
  const Config config = generation_config(model);
  const auto check = [](const char* key, bool set) {
    if (set)
      warn(
          fmt::format("generation_config.json sets {}, which Lathe does not apply, so samples may differ "
                      "from transformers'",
                      key));
  };
  for (const char* key :
       {"suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "no_repeat_ngram_size",
        "min_length", "min_new_tokens", "forced_bos_token_id", "forced_eos_token_id", "stop_strings",
        "epsilon_cutoff", "eta_cutoff", "penalty_alpha"}) {
    check(key, config.is_set(key));
  }
  for (const char* key : {"num_beams", "typical_p"}) check(key, config.number(key, 1) != 1);
}

SamplingParams resolve_defaults(const Sampling& s, const Model& model, int64_t samples) {
  const Config config = generation_config(model);
  const bool filters = s.top_k.value_or(0) > 0 || s.top_p.value_or(1) < 1 || s.min_p.value_or(0) > 0;
  const bool draws = s.draws || config.flag("do_sample", false) || filters || samples > 1;
  const auto pick = [&](const std::optional<double>& given, const char* key, double fallback) {
    return static_cast<float>(given ? *given : config.number(key, fallback));
  };
  SamplingParams draw{.temperature = draws || s.temperature ? pick(s.temperature, "temperature", 1) : 0,
                      .top_k = static_cast<int32_t>(std::min(s.top_k ? *s.top_k : config.index("top_k", 0),
                                                             model.architecture.vocabulary())),
                      .top_p = pick(s.top_p, "top_p", 1),
                      .min_p = pick(s.min_p, "min_p", 0),
                      .repetition_penalty = pick(s.repetition_penalty, "repetition_penalty", 1),
                      .presence_penalty = static_cast<float>(s.presence_penalty),
                      .frequency_penalty = static_cast<float>(s.frequency_penalty)};
  if (draw.repetition_penalty == 0) config.refuse("repetition_penalty", "expected a number above 0.");
  // Dividing by less could overflow, and would draw the likeliest token anyway.
  if (draw.temperature < 1e-6f) draw.temperature = 0;
  return draw;
}

}  // namespace lathe
