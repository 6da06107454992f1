#include <algorithm>

#include "adapters/adapter.h"
#include "checkpoints/lit_llama/adapter.h"
#include "checkpoints/load.h"
#include "checkpoints/training_checkpoint.h"
#include "core/error.h"
#include "core/json.h"
#include "formats/torch/torch_file.h"
#include "graph/passes/quantize.h"
#include "hub/hub.h"
#include "models/styling.h"

namespace lathe {
namespace {

// `name` is a folder, a hub name or a file of lit-llama.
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
  if (choice.model.empty() && !adapter) fail_input("name a model with --model: a folder or a hub name.");
  Model model = load_model(choice.model.empty() ? base_of(adapter->config()) : choice.model);
  if (choice.quantize) quantize(model.graph(), *choice.quantize);
  apply_prompt_style(model, choice.prompt_style);
  return model;
}

void apply_adapter(Model& model, AdapterFiles adapter, const ModelChoice& choice) {
  fit_lit_llama_adapter(adapter, model, /*keeps_style=*/!choice.prompt_style.empty());
  attach_adapter(model, adapter, choice.any_base);
  if (choice.prompt_style.empty()) apply_prompt_style(model, saved_prompt_style(adapter.origin).value_or(""));
}

}  // namespace

Model load_with_adapter(const ModelChoice& choice) {
  if (choice.adapter.empty()) return load_base(choice, nullptr);
  const AdapterFiles adapter = read_adapter(choice.adapter);
  Model model = load_base(choice, &adapter);
  apply_adapter(model, adapter, choice);
  return model;
}

AdaptedModel load_with_adapters(const ModelChoice& choice, const std::vector<std::string>& adapters) {
  std::vector<AdapterFiles> files(adapters.size());
  std::transform(adapters.begin(), adapters.end(), files.begin(), read_adapter);
  AdaptedModel result{load_base(choice, files.empty() ? nullptr : &files.front())};
  std::vector<Parameter>& parameters = result.base.graph().parameters;
  NamedTensors added;
  for (const AdapterFiles& adapter : files) {
    Model model = result.base;
    apply_adapter(model, adapter, choice);
    // Every adapter gives its tensors the same names.
    const std::string prefix = fmt::format("adapter{}.", result.adapted.size() + 1);
    for (Parameter& parameter : std::span(model.graph().parameters).subspan(parameters.size())) {
      for (Piece& piece : parameter.pieces) {
        added.emplace(prefix + piece.name, model.tensors.at(piece.name));
        piece.name.insert(0, prefix);
      }
    }
    parameters = model.graph().parameters;
    result.adapted.push_back(std::move(model.graph()));
    result.texts.push_back(model.text);
    result.base.stop_tokens = model.stop_tokens;  // a style may add its end of turn
  }
  result.base.tensors.merge(added);
  for (Graph& graph : result.adapted) graph.parameters = parameters;
  return result;
}

}  // namespace lathe
