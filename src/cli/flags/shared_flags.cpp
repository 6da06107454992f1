#include "cli/flags/shared_flags.h"

#include "checkpoints/load.h"

namespace lathe::cli {

void add_model_flags(Flags& flags, ModelChoice& choice) {
  add_base_flags(flags, choice);
  flags.add("--adapter", choice.adapter, "An adapter's folder or hub name, or a .pth file of lit-llama");
}

void add_base_flags(Flags& flags, ModelChoice& choice) {
  flags.add("--model", choice.model, "A folder, a hub name or a program (default: the adapter's base)");
  add_quantize_flag(flags, choice.quantize, "Hold the model's matrices as blocks of integers");
  flags.add("--any-base", choice.any_base, "Accept an adapter that was trained on other weights");
  add_prompt_style_flag(flags, choice.prompt_style);
}

void add_context_flag(Flags& flags, int64_t& context, const std::string& meaning) {
  flags.add("--context", context, {8, kSize.most},
            meaning + " (default: the model's context, from 1024 to 8192)");
}

void add_sampling_flags(Flags& flags, Sampling& s) {
  flags.group("Sampling (defaults come from the model's generation_config.json)");
  flags.add("--max-new-tokens", s.max_new_tokens, kSize, "The most tokens in a sample");
  flags.add("--temperature", s.temperature, {0, 1e6}, "0 is greedy");
  flags.add("--top-k", s.top_k, {}, "Keep the k likeliest tokens; 0 is off");
  flags.add("--top-p", s.top_p, kShare, "Keep the fewest tokens whose probability reaches this");
  flags.add("--min-p", s.min_p, kShare, "Keep tokens at least this likely, relative to the likeliest");
  flags.add("--repetition-penalty", s.repetition_penalty, {0.01, 100},
            "Divides the logits of tokens already seen; 1 is off");
  flags.add("--presence-penalty", s.presence_penalty, {-100, 100},
            "Subtracted from the logits of tokens already drawn");
  flags.add("--frequency-penalty", s.frequency_penalty, {-100, 100},
            "The same, once for each time they were drawn");
  flags.add("--stop", s.stop, "End a sample before this text; may be repeated");
  flags.add("--ignore-eos", s.ignore_eos, "Go on past the model's end tokens");
}

void add_quantize_flag(Flags& flags, std::optional<DType>& quantize, const std::string& help) {
  flags.choice("--quantize", quantize, {{"int8", DType::int8}, {"int4", DType::int4}}, help);
}

void add_method_flags(Flags& flags, Method& method, LoraOptions& lora) {
  flags.group("Method");
  flags.choice("--method", method, method_names(), "What to train (default: " + name_of(method) + ")");
  flags.add("--lora-rank", lora.rank, {1, 4096}, "Rank of each update");
  flags.add("--lora-alpha", lora.alpha, kAboveZero, "Updates are scaled by alpha / rank");
  flags.add("--lora-dropout", lora.dropout, kBelowOne, "Dropout on each update's input");
  flags.add_words("--lora-targets", lora.targets,
                  "Layers to adapt, such as q_proj,v_proj (default: every linear layer in the blocks)");
}

void check_method_flags(const Flags& flags, Method method) {
  flags.only_if(method == Method::lora, {"--lora-rank", "--lora-alpha", "--lora-dropout", "--lora-targets"},
                "without --method lora");
}

void add_memory_flags(Flags& flags, int64_t& max_tokens, std::optional<Recompute>& recompute) {
  flags.add("--max-tokens", max_tokens, kSize,
            "Tokens in a micro-batch (default: the fewest that reach full speed)");
  flags.choice(
      "--recompute", recompute,
      {{"none", Recompute::none}, {"cheap", Recompute::cheap}, {"blocks", Recompute::blocks}},
      "Save memory by recomputing in backward; alone it means blocks (default: the fastest that fits)",
      "blocks");
}

}  // namespace lathe::cli
