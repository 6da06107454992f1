// The typed fields of the public structs are those of version 0.1. Later options go by name, so these lists
// do not grow.
#include "api/options.h"

#include <algorithm>

namespace lathe::api {
namespace {

template <class T>
void add_if_set(Options& options, const char* name, const std::optional<T>& value) {
  if (value) options.emplace_back(name, *value);
}

Options typed_options(const Loading& l) {
  return {{"adapter", l.adapter},
          {"any-base", l.any_base},
          {"quantize", l.quantize},
          {"prompt-style", l.prompt_style}};
}

Options typed_options(const Training& t) {
  Options typed{{"method", t.method},
                {"lora-rank", t.lora_rank},
                {"lora-alpha", t.lora_alpha},
                {"lora-dropout", t.lora_dropout},
                {"lora-targets", t.lora_targets},
                {"weight-decay", t.weight_decay},
                {"clip", t.clip},
                {"max-length", t.max_length},
                {"seed", t.seed},
                {"quantize", t.quantize},
                {"prompt-style", t.prompt_style}};
  add_if_set(typed, "lr", t.lr);
  return typed;
}

FinetuneOptions& set_tuning_options(OptionTable& table, const std::string& model, const Options& typed,
                                    const Options& named) {
  table.set(typed, named);
  FinetuneOptions& o = table.tuning();
  if (model.empty() && o.start.adapter.empty()) fail_input("name a model: a folder or a hub name.");
  o.model = model;
  check_method(o.method, o.quantize);
  return o;
}

}  // namespace

DeviceOptions device_options(const Hardware& h) {
  OptionTable table(OptionsOf::hardware);
  table.set({{"device", h.device}, {"dtype", h.dtype}, {"threads", h.threads}}, h.options);
  return table.device;
}

ModelChoice model_choice(const std::string& name, const Loading& l) {
  OptionTable table(OptionsOf::loading);
  table.model.model = name;
  table.set(typed_options(l), l.options);
  return table.model;
}

Generation generation_options(const Sampling& s) {
  Options typed{{"n", s.n},
                {"max-new-tokens", s.max_new_tokens},
                {"presence-penalty", s.presence_penalty},
                {"frequency-penalty", s.frequency_penalty},
                {"stop", s.stop},
                {"ignore-eos", s.ignore_eos},
                {"seed", s.seed},
                {"logprobs", s.logprobs},
                {"batch", s.batch}};
  add_if_set(typed, "temperature", s.temperature);
  add_if_set(typed, "top-k", s.top_k);
  add_if_set(typed, "top-p", s.top_p);
  add_if_set(typed, "min-p", s.min_p);
  add_if_set(typed, "repetition-penalty", s.repetition_penalty);
  OptionTable table(OptionsOf::sampling);
  table.set(typed, s.options);
  const std::vector<std::string>& stop = table.generation.sampling.stop;
  if (std::find(stop.begin(), stop.end(), "") != stop.end())
    fail_input("stop holds an empty string, which would end every sample at once. Remove it.");
  return table.generation;
}

FinetuneOptions trainer_options(const std::string& model, const Training& training) {
  OptionTable table(OptionsOf::trainer);
  return set_tuning_options(table, model, typed_options(training), training.options);
}

FinetuneOptions& set_job_options(OptionTable& table, const std::string& model, const Training& training,
                                 const Finetuning& run) {
  Options typed = typed_options(training), named = training.options;
  typed.insert(typed.end(), {{"data", run.data.string()},
                             {"out", run.out.string()},
                             {"val-data", run.val_data.string()},
                             {"batch", run.batch},
                             {"overwrite", run.overwrite}});
  // Jobs differ in their default.
  if (run.schedule != Finetuning().schedule) typed.emplace_back("schedule", run.schedule);
  // Not every job has them.
  for (const auto& [name, key] : {std::pair{"prompt-key", run.prompt_key},
                                  {"completion-key", run.completion_key},
                                  {"text-key", run.text_key}}) {
    if (!key.empty()) typed.emplace_back(name, key);
  }
  add_if_set(typed, "steps", run.steps);
  add_if_set(typed, "epochs", run.epochs);
  add_if_set(typed, "warmup", run.warmup);
  named.insert(named.end(), run.options.begin(), run.options.end());
  FinetuneOptions& o = set_tuning_options(table, model, typed, named);
  if (o.sources.data.empty()) fail_input("name the file of examples with data.");
  return o;
}

PretrainOptions pretrain_options(const Pretraining& run) {
  OptionTable table(OptionsOf::pretrain);
  table.set({{"data", run.data.string()}, {"out", run.out.string()}}, run.options);
  if (table.pretrain.sources.data.empty()) fail_input("name the text or the corpus to train on with data.");
  return table.pretrain;
}

EvalOptions eval_options(const std::string& model, const Loading& loading, const Evaluation& run) {
  Options typed = typed_options(loading), named = loading.options;
  typed.insert(typed.end(), {{"data", run.data.string()}, {"metric", run.metric}});
  named.insert(named.end(), run.options.begin(), run.options.end());
  OptionTable table(OptionsOf::evaluate);
  table.evaluation.model.model = model;
  table.set(typed, named);
  if (table.evaluation.data.empty()) fail_input("name the file of held-out rows with data.");
  return table.evaluation;
}

int64_t length_for(const lathe::Model& model, int64_t given, const std::string& name) {
  model.check_length(in_range(name, given, 0, kSize.most), name);
  return given > 0 ? given : default_max_length(model);
}

}  // namespace lathe::api
