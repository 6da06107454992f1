#include "train/jobs/finetune.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "checkpoints/load.h"
#include "core/error.h"
#include "core/progress.h"
#include "core/random.h"
#include "models/styling.h"
#include "train/jobs/fields.h"

namespace lathe {
namespace {

uint64_t hash_of_trained_names(const Graph& graph) {
  uint64_t hash = 0;
  for (const Parameter& parameter : graph.parameters) {
    for (const Piece& piece : parameter.pieces)
      hash = parameter.trained ? random_bits(hash, hash_text(piece.name)) : hash;
  }
  return hash;
}

// The special tokens that the examples train but that the model never learnt, because it cannot tell them
// from several others. An adapter leaves the head frozen, so it cannot teach them.
std::vector<TokenId> untrained_tokens(const Model& model, const ExampleStore& examples) {
  std::set<TokenId> special;
  for (const Example& example : examples) {
    for (size_t i = 0; i < example.ids.size(); ++i) {
      if (example.trained[i] && model.text.tokenizer->is_special(example.ids[i]))
        special.insert(example.ids[i]);
    }
  }
  const StoredTensor& head = model.tensors.at(model.graph().parameters[model.architecture.head].name());
  const int64_t width = head.shape[1];
  const auto read = [&](int64_t id, std::vector<float>& row) {
    head.read(id * width, std::ssize(row), row.data(), DType::f32);
  };
  // Rows that were never trained start alike or are pushed the same way, and end within a few percent of each
  // other. The first columns are enough to see it.
  constexpr double kAlike = 0.03;
  constexpr int kCrowd = 8;
  std::vector<float> own(std::min<int64_t>(width, 128)), other = own;
  std::vector<TokenId> untrained;
  for (const TokenId id : special) {
    read(id, own);
    int twins = 0;
    for (int64_t rival = 0; rival < head.shape[0] && twins < kCrowd; ++rival) {
      if (rival == id || (rival < model.text.tokenizer->size() &&
                          !model.text.tokenizer->is_special(static_cast<TokenId>(rival))))
        continue;
      read(rival, other);
      double distance = 0, size = 0;
      for (size_t j = 0; j < own.size(); ++j) {
        distance += std::pow(own[j] - other[j], 2);
        size += std::pow(own[j], 2);
      }
      twins += distance <= kAlike * kAlike * size;
    }
    if (twins == kCrowd) untrained.push_back(id);
  }
  return untrained;
}

}  // namespace

void save_result(const FinetuneOptions& options, const Model& model, const ParameterStore& store,
                 const Path& folder) {
  options.method == Method::full ? save_model(model, store, folder)
                                 : save_adapter(model, options.lora, store, folder);
}

RunResult finetune(DeviceContext& device, FinetuneOptions options) {
  const bool lora = options.method == Method::lora, adapts = options.method != Method::full;
  check_method(options.method, options.quantize);
  TrainOptions& settings = options.run.train;
  settings.learning_rate = settings.learning_rate.value_or(default_learning_rate(options.method));
  check_output(options.run, adapts);

  // The data is read before the weights are fetched, so that a fault in it shows at once.
  Model model = load_model(options.model, ModelFiles::tokenizer);
  apply_prompt_style(model, options.prompt_style);
  const FinetuningData loaded = load_finetuning_data(options.sources, model, options.run, device.threads);

  load_weights(model);
  if (adapts) {
    for (const TokenId id : untrained_tokens(model, *loaded.examples)) {
      warn(
          fmt::format("the model never learnt the token {}, and {} leaves its row frozen, so the tuned "
                      "model will not produce it reliably. "
                      "Use --method full, or start from the instruction-tuned model.",
                      model.text.tokenizer->token_bytes(id, false), lora ? "LoRA" : "the adapter"));
    }
  }
  apply_method(model, options.method, options.lora, options.quantize);

  Settings method = job_settings(options);
  if (lora)
    method.push_back({"[the list of --lora-targets]", std::to_string(hash_of_trained_names(model.graph()))});
  const auto save = [&](const ParameterStore& store, const Path& folder) {
    save_result(options, model, store, folder);
  };
  return train(device, model, loaded.data, options.run, loaded.summary, save, method);
}

}  // namespace lathe
