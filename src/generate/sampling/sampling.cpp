#include "generate/sampling/sampling.h"

#include "core/ascii.h"
#include "core/error.h"
#include "core/progress.h"

namespace lathe {

namespace {

Config generation_config(const Model& model) {
  return {*model.generation_config, model.name + "/generation_config.json"};
}

TokenBias parse_token_bias(std::string_view word) {
  const size_t sign = std::min(word.find('='), word.size());
  const auto token = parse_number<TokenId>(word.substr(0, sign));
  const auto bias = parse_number<float>(word.substr(std::min(sign + 1, word.size())));
  if (!token || !bias || !(*bias >= -100 && *bias <= 100))
    fail_input("--logit-bias {}: expected a token's id and a bias from -100 to 100, such as 42=-5.", word);
  return {*token, *bias};
}

Field::Custom token_bias_variable(std::vector<TokenBias>& biases) {
  const auto set = [&biases](const std::vector<std::string>& words) {
    biases.clear();
    for (const std::string& word : words) biases.push_back(parse_token_bias(word));
  };
  const auto text = [&biases] {
    std::string joined;
    for (const auto& [token, bias] : biases)
      joined += fmt::format("{}{}={}", joined.empty() ? "" : " ", token, bias);
    return joined;
  };
  return {set, text};
}

}  // namespace

void add_sampling_fields(Fields& f, Sampling& s) {
  f.group("Sampling (defaults come from the model's generation_config.json)");
  f.add("--max-new-tokens", s.max_new_tokens, kSize, "The most tokens in a sample");
  f.add("--temperature", s.temperature, {0, 1e6}, "Divides the logits; 0 is greedy");
  f.add("--top-k", s.top_k, {}, "Keep the k most probable tokens; 0 is off");
  f.add("--top-p", s.top_p, kShare, "Keep the fewest tokens whose probability reaches this");
  f.add("--min-p", s.min_p, kShare, "Keep tokens with at least this fraction of the top probability");
  f.add("--repetition-penalty", s.repetition_penalty, {0.01, 100},
        "Divides the logits of tokens already seen; 1 is off");
  f.add("--presence-penalty", s.presence_penalty, {-100, 100},
        "Subtracted from the logits of tokens already sampled");
  f.add("--frequency-penalty", s.frequency_penalty, {-100, 100},
        "Subtracted from a token's logit once for each time it was sampled");
  f.add("--stop", s.stop, "End a sample before this text; may be repeated");
  f.add("--ignore-eos", s.ignore_eos, "Continue past the model's EOS tokens");
  f.add("--seed", s.seed, "Seeds the sampling (default: 0)");
  f.add("--min-tokens", s.min_tokens, {0, kSize.most}, "Sample no EOS token before this many others");
  f.add_list("--logit-bias", token_bias_variable(s.logit_bias), "ID=BIAS",
             "Add to the logits of these tokens")
      .style = ListStyle::commas;
  add_constraint_fields(f, s.constraint);
}

void add_generation_fields(Fields& f, int64_t& samples, int64_t& batch, Sampling& s) {
  f.add("-n", samples, kSize, "Samples for each prompt");
  f.add("--batch", batch, {1, 65536}, "Samples to run at a time, over all ranks");
  f.choice(
      "--logprobs", s.log_probs,
      {{"raw", LogProbKind::raw}, {"tempered", LogProbKind::tempered}, {"filtered", LogProbKind::filtered}},
      "Which distribution the reported log-probabilities belong to (default: raw)");
  add_sampling_fields(f, s);
}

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
  const bool is_random = s.do_sample || config.flag("do_sample", false) || filters || samples > 1;
  const auto pick = [&](const std::optional<double>& given, const char* key, double fallback) {
    return static_cast<float>(given ? *given : config.number(key, fallback));
  };
  SamplingParams params{.temperature = is_random || s.temperature ? pick(s.temperature, "temperature", 1) : 0,
                        .top_k = static_cast<int32_t>(std::min(s.top_k ? *s.top_k : config.index("top_k", 0),
                                                               model.architecture.vocabulary())),
                        .top_p = pick(s.top_p, "top_p", 1),
                        .min_p = pick(s.min_p, "min_p", 0),
                        .repetition_penalty = pick(s.repetition_penalty, "repetition_penalty", 1),
                        .presence_penalty = static_cast<float>(s.presence_penalty),
                        .frequency_penalty = static_cast<float>(s.frequency_penalty)};
  if (params.repetition_penalty == 0) config.refuse("repetition_penalty", "expected a number above 0.");
  // Dividing by less could overflow, and would pick the most probable token anyway.
  if (params.temperature < 1e-6f) params.temperature = 0;
  return params;
}

}  // namespace lathe
