#include "train/jobs/finetune.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "checkpoints/load.h"
#include "core/error.h"
#include "core/progress.h"
#include "core/random.h"
#include "data/examples/packing.h"
#include "models/styling.h"
#include "text/utf8.h"
#include "train/jobs/fields.h"

namespace lathe {
namespace {

std::string marked_text(const Example& example, const Tokenizer& tokenizer) {
  std::string text;
  for (size_t i = 0; i < example.ids.size(); ++i) {
    if (example.trained[i] && !example.trained[i - 1]) text += "⟦";
    text += tokenizer.token_bytes(example.ids[i], i == 0);
    if (example.trained[i] && (i + 1 == example.ids.size() || !example.trained[i + 1])) text += "⟧";
  }
  return repair_utf8(text);
}

template <class Examples>
std::string counts_of(const Examples& examples) {
  int64_t tokens = 0, trained = 0, longest = 0;
  for (const Example& example : examples) {
    tokens += std::ssize(example.ids);
    trained += trained_tokens(example);
    longest = std::max(longest, std::ssize(example.ids));
  }
  return fmt::format("{} examples, {} tokens, {} trained, longest {}", format_count(std::ssize(examples)),
                     format_count(tokens), format_count(trained), format_count(longest));
}

uint64_t hash_of_trained_names(const Graph& graph) {
  uint64_t hash = 0;
  for (const Parameter& parameter : graph.parameters) {
    for (const Piece& piece : parameter.pieces)
      hash = parameter.trained ? random_bits(hash, hash_text(piece.name)) : hash;
  }
  return hash;
}

// Moves a seeded choice of the examples out.
std::vector<Example> hold_out(ExampleStore& examples, double share, uint64_t seed) {
  const int64_t total = std::ssize(examples),
                count = std::max<int64_t>(std::llround(share * static_cast<double>(total)), 1);
  if (count >= total)
    fail_input("--val-split {} leaves none of the {} examples to train on. Lower it.", share, total);
  const uint64_t key = random_bits(seed, hash_text("validation"));
  return examples.take([&](int64_t index) { return shuffled(index, total, key) < count; });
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

int64_t default_max_length(const Model& model) {
  return std::min<int64_t>(model.architecture.position_limit(), 2048);
}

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
  if (options.validation_share > 0 && !options.validation_data.empty())
    fail_input("give --val-data or --val-split, not both.");

  // The data is read before the weights are fetched, so that a fault in it shows at once.
  Model model = load_model(options.model, ModelFiles::tokenizer);
  model.check_length(options.max_length, "--max-length");
  apply_prompt_style(model, options.prompt_style);
  const int64_t max_length = options.max_length > 0 ? options.max_length : default_max_length(model);
  TrainingData data;
  const auto load = [&](const std::vector<Path>& paths) {
    Dataset dataset = load_dataset(paths, options.keys, model.required_text(), max_length, device.threads);
    for (size_t index = 0; index < dataset.examples.size(); ++index) {
      const Example example = dataset.examples[index];
      model.check_ids(example.ids, dataset.place_of(index) + ": this row");
      data.longest = std::max(data.longest, rows_needed(example));
    }
    return dataset;
  };
  Dataset dataset = load(options.data);
  ExampleStore& examples = dataset.examples;
  if (!options.validation_data.empty()) data.validation = load(options.validation_data).examples.take_all();
  if (options.validation_share > 0)
    data.validation = hold_out(examples, options.validation_share, settings.seed);
  data.size = std::ssize(examples);
  data.identity = identity_of(examples);
  data.is_uneven = true;
  data.at = [&](const SampleIndex& index) { return examples[index.example]; };

  load_weights(model);
  if (adapts) {
    for (const TokenId id : untrained_tokens(model, examples)) {
      warn(
          fmt::format("the model never learnt the token {}, and {} leaves its row frozen, so the tuned "
                      "model will not produce it reliably. "
                      "Use --method full, or start from the instruction-tuned model.",
                      model.text.tokenizer->token_bytes(id, false), lora ? "LoRA" : "the adapter"));
    }
  }
  apply_method(model, options.method, options.lora, options.quantize);

  std::string summary;
  if (options.run.dry_run) {
    summary = fmt::format("The example on line {}, with trained tokens in ⟦ ⟧:\n\n{}\n\n", examples[0].line,
                          marked_text(examples[0], *model.text.tokenizer));
  }
  summary += fmt::format("data: {} rows; {}; {} cut at {} tokens, {} dropped\n", dataset.kind,
                         counts_of(examples), dataset.truncated, max_length, dataset.dropped_lines.size());
  if (!data.validation.empty()) summary += fmt::format("validation: {}\n", counts_of(data.validation));
  Settings method = job_settings(options);
  if (lora)
    method.push_back({"[the list of --lora-targets]", std::to_string(hash_of_trained_names(model.graph()))});
  return train(
      device, model, data, options.run, summary,
      [&](const ParameterStore& store) { save_result(options, model, store, options.run.out); }, method);
}

}  // namespace lathe
