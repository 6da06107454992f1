#include "train/jobs/tuned_model.h"

#include <fmt/ranges.h>

#include "adapters/new_tokens.h"
#include "adapters/trained_tables.h"
#include "checkpoints/load.h"
#include "core/error.h"
#include "graph/passes/adapt.h"
#include "models/styling.h"

namespace lathe {
namespace {

// The adapter decides the method and LoRA's shape. A flag may repeat what it says, but not contradict it.
void adopt_settings(FinetuneOptions& o, Model& model, const AdapterExtras& extras) {
  const auto refuse_if = [&](bool differs, const char* flag, const std::string& own) {
    if (!differs || !o.given.contains(flag)) return;
    fail_input(
        "{} conflicts with --adapter {}, which has {}. Leave the flag out, or merge the adapter with "
        "`lathe export` and start a new one on the result.",
        flag, o.start.adapter, own);
  };
  const Method method = model.adapter == AdapterKind::lora            ? Method::lora
                        : model.adapter == AdapterKind::llama_adapter ? Method::adapter
                                                                      : Method::adapter_v2;
  refuse_if(o.method != method, "--method", "the method " + name_of(method));
  o.method = method;
  if (method != Method::lora) {
    for (const char* flag : {"--lora-rank", "--lora-alpha", "--lora-dropout", "--lora-targets"})
      refuse_if(true, flag, "no LoRA");
    return;
  }
  const Config config(*extras.config, o.start.adapter + "/" + kAdapterConfigFile);
  const int64_t rank = config.count("r", 8);
  const double alpha = config.number("lora_alpha", 8);
  refuse_if(o.lora.rank != rank, "--lora-rank", fmt::format("rank {}", rank));
  refuse_if(o.lora.alpha != alpha, "--lora-alpha", fmt::format("alpha {}", alpha));
  refuse_if(!adapts_same_modules(model.graph(), o.lora.targets), "--lora-targets", "other targets");
  o.lora.rank = rank;
  o.lora.alpha = alpha;
  if (!o.given.contains("--lora-dropout")) o.lora.dropout = config.number("lora_dropout", 0);
  if (o.lora.dropout >= 1) config.refuse("lora_dropout", "expected a number below 1.");
  set_lora_dropout(model.graph(), static_cast<float>(o.lora.dropout));
}

}  // namespace

Model open_for_tuning(FinetuneOptions& o, AdapterExtras& extras) {
  const StartOptions& start = o.start;
  const bool full = o.method == Method::full, trains_tables = !start.tokens.empty() || start.train_embeddings;
  Model model;
  if (start.adapter.empty()) {
    model = load_model(o.model, trains_tables ? ModelFiles::weights : ModelFiles::tokenizer);
    apply_prompt_style(model, o.prompt_style);
    if (trains_tables) extras = extras_for(model);
  } else {
    model = load_with_adapter({o.model, start.adapter, start.any_base, o.quantize, o.prompt_style},
                              full ? AdapterUse::merge : AdapterUse::train, &extras);
    if (!full) adopt_settings(o, model, extras);
  }
  if (trains_tables && !full && o.method != Method::lora) {
    fail_input("{} needs --method lora or full, because a LLaMA-Adapter has no place for embeddings.",
               start.train_embeddings ? "--train-embeddings" : "--add-tokens");
  }
  const Tokenizer* before = model.text.tokenizer.get();
  const std::vector<TokenId> rows = add_tokens(model, start.tokens);
  extras.has_tokenizer |= model.text.tokenizer.get() != before;
  if (o.method == Method::lora) choose_trained_rows(extras, model, rows, start.train_embeddings);
  o.run.train.learning_rate = o.run.train.learning_rate.value_or(default_learning_rate(o.method));
  return model;
}

void make_trainable(Model& model, const FinetuneOptions& o, const AdapterExtras& extras) {
  if (model.adapter == AdapterKind::none) apply_method(model, o.method, o.lora, o.quantize);
  if (o.method == Method::lora) train_tables(model, extras);
}

void save_result(const FinetuneOptions& options, const Model& model, const AdapterExtras& extras,
                 const ParameterReader& read, const Path& folder) {
  options.method == Method::full ? save_model(model, read, folder)
                                 : save_adapter(model, options.lora, read, folder, extras);
}

}  // namespace lathe
