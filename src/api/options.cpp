#include "api/options.h"

#include <algorithm>
#include <utility>

#include "checkpoints/load.h"

namespace lathe::api {
namespace {

constexpr double kHuge = 1e9;

template <class T>
T chosen(std::string_view name, const std::string& word,
         const std::vector<std::pair<std::string, T>>& choices) {
  std::string words;
  for (const auto& [known, value] : choices) {
    if (word == known) return value;
    if (!known.empty()) words += fmt::format("{}{}", words.empty() ? "" : ", ", known);
  }
  fail_input("{} is \"{}\". Choose one of {}.", name, word, words);
}

std::optional<DType> quantized_type(const std::string& word) {
  return chosen<std::optional<DType>>("quantize", word,
                                      {{"", std::nullopt}, {"int8", DType::int8}, {"int4", DType::int4}});
}

}  // namespace

DeviceOptions device_options(const Hardware& h) {
  return {.device = chosen<const char*>(
              "device", h.device,
              {{"auto", "auto"}, {"cpu", "cpu"}, {"cuda", "cuda"}, {"reference", "reference"}}),
          .compute_dtype = chosen<std::optional<DType>>("dtype", h.dtype,
                                                        {{"auto", std::nullopt},
                                                         {"f32", DType::f32},
                                                         {"bf16", DType::bf16},
                                                         {"fp16", DType::f16},
                                                         {"fp8", DType::e4m3}}),
          .threads = static_cast<int>(in_range("threads", h.threads, 0, 1024))};
}

ModelChoice model_choice(const std::string& name, const Loading& loading) {
  return {.model = name,
          .adapter = loading.adapter,
          .any_base = loading.any_base,
          .quantize = quantized_type(loading.quantize),
          .prompt_style = loading.prompt_style};
}

lathe::Sampling sampling_options(const Sampling& s) {
  in_range("n", s.n, 1, kLargestSize);
  in_range("batch", s.batch, 1, 65536);
  if (std::find(s.stop.begin(), s.stop.end(), "") != s.stop.end())
    fail_input("stop holds an empty string, which would end every sample at once. Remove it.");
  lathe::Sampling o;
  o.max_new_tokens = in_range("max_new_tokens", s.max_new_tokens, 1, kLargestSize);
  o.temperature = in_range("temperature", s.temperature, 0, 1e6);
  o.top_k = in_range("top_k", s.top_k, 0, kHuge);
  o.top_p = in_range("top_p", s.top_p, 0, 1);
  o.min_p = in_range("min_p", s.min_p, 0, 1);
  o.repetition_penalty = in_range("repetition_penalty", s.repetition_penalty, 0.01, 100);
  o.presence_penalty = in_range("presence_penalty", s.presence_penalty, -100, 100);
  o.frequency_penalty = in_range("frequency_penalty", s.frequency_penalty, -100, 100);
  o.stop = s.stop;
  o.ignore_eos = s.ignore_eos;
  o.seed = s.seed;
  o.log_probs = chosen<LogProbKind>(
      "logprobs", s.logprobs,
      {{"raw", LogProbKind::raw}, {"tempered", LogProbKind::tempered}, {"filtered", LogProbKind::filtered}});
  return o;
}

FinetuneOptions finetune_options(const std::string& model, const Training& training, const Finetuning& run) {
  if (model.empty()) fail_input("name a model: a folder or a hub name.");
  FinetuneOptions o;
  o.model = model;
  o.method = chosen("method", training.method, method_names());
  o.quantize = quantized_type(training.quantize);
  check_method(o.method, o.quantize);
  o.prompt_style = training.prompt_style;
  o.lora.rank = in_range("lora_rank", training.lora_rank, 1, 4096);
  o.lora.alpha = in_range("lora_alpha", training.lora_alpha, 1e-30, kHuge);
  o.lora.dropout = in_range("lora_dropout", training.lora_dropout, 0, 0.999999);
  o.lora.targets = training.lora_targets;
  if (training.max_length != 0) o.max_length = in_range("max_length", training.max_length, 2, kLargestSize);
  o.data = {run.data};
  if (!run.val_data.empty()) o.validation_data = {run.val_data};
  o.keys.prompt = run.prompt_key;
  o.keys.completion = run.completion_key;
  o.keys.text = run.text_key;
  o.run.out = run.out;
  o.run.overwrite = run.overwrite;

  TrainOptions& t = o.run.train;
  t.learning_rate = in_range("lr", training.lr, 0, kHuge).value_or(default_learning_rate(o.method));
  t.weight_decay = in_range("weight_decay", training.weight_decay, 0, kHuge);
  t.clip = in_range("clip", training.clip, 0, kHuge);
  t.seed = training.seed;
  t.steps = in_range("steps", run.steps, 1, kHuge);
  t.epochs = in_range("epochs", run.epochs, 1e-30, 1e6);
  t.batch = in_range("batch", run.batch, 1, kLargestSize);
  t.warmup = in_range("warmup", run.warmup, 0, kHuge);
  t.decay =
      chosen<Decay>("schedule", run.schedule,
                    {{"cosine", Decay::cosine}, {"linear", Decay::linear}, {"constant", Decay::constant}});
  return o;
}

int64_t length_for(const lathe::Model& model, int64_t given, const std::string& name) {
  model.check_length(in_range(name, given, 0, kLargestSize), name);
  return given > 0 ? given : default_max_length(model);
}

}  // namespace lathe::api
