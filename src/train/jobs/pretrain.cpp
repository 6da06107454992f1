#include "train/jobs/pretrain.h"

#include "adapters/new_tokens.h"
#include "checkpoints/load.h"
#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"
#include "graph/passes/adapt.h"
#include "models/families/custom.h"
#include "text/tokenizer/merge_files.h"
#include "train/jobs/fields.h"

namespace lathe {
namespace {

// Its tokenizer is null if none is named.
TextFormat named_text(const PretrainOptions& options) {
  if (!options.merges_file.empty()) return {load_merge_files(options.vocabulary_file, options.merges_file)};
  return options.tokenizer.empty() ? TextFormat{} : load_text_format(options.tokenizer);
}

// `tokens` is how many the tokenizer or the data needs.
Json new_config(const PretrainOptions& options, int64_t tokens) {
  const auto note_growth = [&](int64_t planned) {
    if (planned > 0 && planned < tokens)
      note(fmt::format("the vocabulary grows to the tokenizer's {} tokens", format_count(tokens)));
  };
  if (!options.preset.empty()) {
    Json config = config_of(options.preset);
    const int64_t planned = Config(config, options.preset).count("vocab_size", 1);
    note_growth(planned);
    config["vocab_size"] = std::max(planned, tokens);
    return config;
  }
  Shape shape = options.shape.value_or(Shape{});
  const int64_t length = options.sources.sequence_length;
  if (shape.context_length == 0) shape.context_length = length;
  if (shape.context_length < length)
    fail_input("--max-positions {} is less than --seq {}. Raise it.", shape.context_length, length);
  note_growth(shape.vocabulary);
  shape.vocabulary = round_up(std::max(shape.vocabulary, tokens), options.vocabulary_multiple);
  return config_of(shape);
}

Model fresh_model(const PretrainOptions& options) {
  TextFormat text = named_text(options);
  const std::optional<int64_t> seen = text.tokenizer ? std::nullopt : corpus_vocabulary(options.sources);
  if (!text.tokenizer && !seen) text = load_text_format("bytes");
  // What a corpus seems to need is an estimate, rounded up. It gives way to a size that was given, and to a
  // preset's unless that is plainly too small.
  const auto is_settled = [&] {
    if (options.preset.empty()) return options.shape && options.shape->vocabulary > 0;
    const Json preset = config_of(options.preset);
    return round_up(Config(preset, options.preset).count("vocab_size", 1), kVocabularyMultiple) >= *seen;
  };
  Json config = new_config(options, text.tokenizer ? text.tokenizer->size() : is_settled() ? 1 : *seen);
  const auto id_or_null = [](std::optional<TokenId> id) { return id ? Json(*id) : Json(); };
  if (text.tokenizer || !config.contains("eos_token_id")) {
    config["bos_token_id"] = id_or_null(text.tokenizer ? text.tokenizer->bos() : std::nullopt);
    config["eos_token_id"] = id_or_null(text.tokenizer ? text.tokenizer->eos() : options.end_token);
  }
  const std::string origin =
      options.preset.empty() ? "a new " + options.shape.value_or(Shape{}).arch : options.preset;
  Model model = Model::from_config(config, origin);
  if (text.tokenizer) {
    model.set_text(std::move(text.tokenizer), std::move(text.chat));
  } else {
    model.text.end_of_text = options.end_token;
    note("no --tokenizer is given, so the model is saved without one, and takes and gives ids");
  }
  return model;
}

bool has_weights(const PretrainOptions& options) {
  return !options.model.empty() || !options.start.adapter.empty();
}

Model chosen_model(const PretrainOptions& options, AdapterExtras& extras) {
  if (has_weights(options) + !options.preset.empty() + options.shape.has_value() > 1) {
    fail_input(
        "describe the model in one way: --model, --shape, or --arch with --layers, --hidden and --heads.");
  }
  if (!has_weights(options)) return fresh_model(options);
  Model model = load_with_adapter({options.model, options.start.adapter, options.start.any_base},
                                  AdapterUse::merge, &extras);
  if (TextFormat text = named_text(options); text.tokenizer)
    model.set_text(std::move(text.tokenizer), std::move(text.chat));
  return model;
}

}  // namespace

RunResult pretrain(DeviceContext& device, PretrainOptions options) {
  TrainOptions& settings = options.run.train;
  settings.learning_rate = settings.learning_rate.value_or(has_weights(options) ? 1e-4 : 1e-3);
  check_output(options.run, false);
  options.run.started = start_time(options.run, *device.ranks);
  AdapterExtras extras;
  Model model = chosen_model(options, extras);
  add_tokens(model, options.start.tokens);
  train_everything(model.graph());
  model.check_layout(RankLayout::of(device.mesh), Workload::training);
  model.check_length(options.sources.sequence_length, "--seq");
  if (model.config->value("model_type", "") == kCustomType)
    note(
        "transformers has no model with this custom architecture, so it is saved in a form that only Lathe "
        "loads");

  PretrainingData loaded = load_pretraining_data(options.sources, model, settings, device.threads);
  if (options.skip_held_out) {
    loaded.data.validation.clear();
    loaded.data.test.clear();
  }
  if (options.may_lack_validation && loaded.data.validation.empty()) settings.validate_every = 0;
  return train(
      device, model, loaded.data, options.run, loaded.summary,
      [&](const ParameterReader& read, const Path& folder) { save_model(model, read, folder); },
      job_settings(options, extras));
}

}  // namespace lathe
