#include <algorithm>

#include "adapters/adapter.h"
#include "adapters/adapter_text.h"
#include "adapters/weight_views.h"
#include "checkpoints/lit_llama/adapter.h"
#include "checkpoints/load.h"
#include "checkpoints/read_adapter.h"
#include "checkpoints/training_checkpoint.h"
#include "core/error.h"
#include "core/json.h"
#include "formats/torch/torch_file.h"
#include "graph/passes/quantize.h"
#include "hub/hub.h"
#include "models/styling.h"

namespace lathe {
namespace {

std::string base_of(const Config& config) {
  if (!config.is_set("base_model_name_or_path"))
    config.refuse("base_model_name_or_path", "name the model with --model.");
  std::string base = config.text("base_model_name_or_path") +
                     (config.is_set("revision") ? "@" + config.text("revision") : "");
  if (Path(base).is_absolute() && !std::filesystem::exists(base))
    config.refuse("base_model_name_or_path", "there is no such folder. Name the model with --model.");
  return base;
}

// `adapter` may be null.
Model load_base(const ModelChoice& choice, const AdapterFiles* adapter) {
  if (choice.model.empty() && !adapter)
    fail_input("name a model with --model: a folder, a GGUF file or a hub name.");
  Model model = load_model(choice.model.empty() ? base_of(adapter->config()) : choice.model);
  if (choice.quantize) quantize(model.graph(), *choice.quantize);
  return model;
}

AdapterExtras apply_adapter(Model& model, AdapterFiles adapter, const ModelChoice& choice, AdapterUse use) {
  fit_lit_llama_adapter(adapter, model, /*keeps_style=*/!choice.prompt_style.empty());
  const Path folder = adapter.origin;
  AdapterExtras extras = attach_adapter(model, std::move(adapter), use, choice.any_base);
  extras.has_tokenizer = use_adapter_text(model, folder);
  return extras;
}

// Adds to `shared` the parameters of `model` that are not the first `base_count` of it, with `prefix` before
// their names, because all adapters use the same ones. The model's graph then refers to that list.
void share_parameters(Model& model, Model& shared, size_t base_count, const std::string& prefix) {
  Graph& graph = model.graph();
  const std::vector<Parameter>& all = shared.graph().parameters;
  const size_t first_own = all.size();
  std::vector<int32_t> places;
  for (Parameter parameter : graph.parameters) {
    const size_t index = places.size();
    const auto is_unchanged = [&](const Piece& piece) {
      return is_same_view(model.tensors.at(piece.name), shared.tensors.at(piece.name));
    };
    if (index < base_count && std::all_of(parameter.pieces.begin(), parameter.pieces.end(), is_unchanged)) {
      places.push_back(static_cast<int32_t>(index));
      continue;
    }
    for (Piece& piece : parameter.pieces) {
      shared.tensors.emplace(prefix + piece.name, model.tensors.at(piece.name));
      piece.name.insert(0, prefix);
    }
    places.push_back(shared.graph().add(std::move(parameter)));
  }
  for (ValueInfo& value : graph.values) {
    if (value.storage == Storage::parameter) value.index = places[value.index];
  }
  model.architecture.embedding = places[model.architecture.embedding];
  model.architecture.head = places[model.architecture.head];
  // Earlier adapters' entries stay empty. A whole list in every graph would take hundreds of megabytes.
  graph.parameters = std::vector<Parameter>(all.size());
  for (size_t i = 0; i < all.size(); ++i) {
    if (i < base_count || i >= first_own) graph.parameters[i] = all[i];
  }
}

// Trainers save the tokenizer with every adapter, and each copy takes tens of megabytes.
void share_tokenizer(TextFormat& text, const TextFormat& other) {
  if (text.tokenizer && other.tokenizer && text.tokenizer != other.tokenizer &&
      text.tokenizer->files().contents == other.tokenizer->files().contents)
    text.tokenizer = other.tokenizer;
}

}  // namespace

AdapterFiles read_adapter(const std::string& name) {
  namespace fs = std::filesystem;
  if (is_lit_llama_adapter(name)) return read_lit_llama_adapter(name);
  const Path folder = resolve_adapter(name), config = folder / kAdapterConfigFile,
             weights = folder / kAdapterWeightFile, older_weights = folder / "adapter_model.bin";
  if (!fs::exists(config) && is_training_checkpoint(folder))
    return read_sharded_adapter(folder, read_adapter);
  if (!fs::exists(config))
    fail_input("{}: holds no {}. Name an adapter's folder; a whole model goes with --model.", name,
               kAdapterConfigFile);
  return {folder, config.string(), std::make_shared<const Json>(read_json_object(config)),
          !fs::exists(weights) && fs::exists(older_weights) ? read_torch_file(older_weights)
                                                            : read_safetensors(weights)};
}

Model load_with_adapter(const ModelChoice& choice, AdapterUse use, AdapterExtras* extras) {
  const std::optional<AdapterFiles> adapter =
      choice.adapter.empty() ? std::nullopt : std::optional(read_adapter(choice.adapter));
  Model model = load_base(choice, adapter ? &*adapter : nullptr);
  if (adapter) {
    AdapterExtras found = apply_adapter(model, *adapter, choice, use);
    if (extras) *extras = std::move(found);
  }
  apply_prompt_style(model, choice.prompt_style);
  apply_chat_options(model.text, choice.chat);
  return model;
}

AdaptedModel load_with_adapters(const ModelChoice& choice, const std::vector<std::string>& adapters) {
  std::vector<AdapterFiles> files(adapters.size());
  std::transform(adapters.begin(), adapters.end(), files.begin(), read_adapter);
  const Model base = load_base(choice, files.empty() ? nullptr : &files.front());
  AdaptedModel result{base};
  apply_prompt_style(result.base, choice.prompt_style);
  for (const AdapterFiles& adapter : files) {
    Model model = base;
    apply_adapter(model, adapter, choice, AdapterUse::run);
    apply_prompt_style(model, choice.prompt_style);
    share_parameters(model, result.base, base.graph().parameters.size(),
                     fmt::format("adapter{}.", result.adapted.size() + 1));
    model.tensors.clear();
    share_tokenizer(model.text, result.base.text);
    for (const Model& earlier : result.adapted) share_tokenizer(model.text, earlier.text);
    result.adapted.push_back(std::move(model));
  }
  // A template's variables are for those that have a template, as long as one does.
  std::vector<TextFormat*> texts{&result.base.text};
  for (Model& model : result.adapted) texts.push_back(&model.text);
  const bool any_chat =
      std::any_of(texts.begin(), texts.end(), [](const TextFormat* text) { return text->chat.has_value(); });
  for (TextFormat* text : texts)
    apply_chat_options(*text, text->chat || !any_chat ? choice.chat : ChatOptions{choice.chat.system});
  return result;
}

}  // namespace lathe
