#include "models/adapter.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "core/error.h"
#include "core/json.h"
#include "graph/adapt.h"
#include "graph/quantize.h"
#include "models/saving.h"
#include "models/styling.h"

namespace lathe {
namespace {

// In the weight file's metadata, where PEFT does not look. A new way to fingerprint needs a new key.
constexpr const char* kBaseKey = "lathe_base_fingerprint_v1";
constexpr const char* kConfigFile = "adapter_config.json";
constexpr const char* kWeightFile = "adapter_model.safetensors";

// PEFT's rule for a list of targets.
bool is_named_by(const std::string& module, const std::string& target) {
  return module == target || module.ends_with("." + target);
}

bool is_targeted(const std::string& module, const std::vector<std::string>& targets) {
  return std::any_of(targets.begin(), targets.end(),
                     [&](const std::string& target) { return is_named_by(module, target); });
}

std::vector<std::string> module_kinds(const Graph& graph) {
  std::set<std::string> kinds;
  for (const std::string& module : adaptable_modules(graph))
    kinds.insert(module.substr(module.rfind('.') + 1));
  return {kinds.begin(), kinds.end()};
}

std::vector<std::string> targets_of(const Graph& graph, const LoraOptions& options) {
  const bool all = options.targets.empty() || options.targets == std::vector<std::string>{"all-linear"};
  return all ? module_kinds(graph) : options.targets;
}

struct AdapterFiles {  // NOLINT(bugprone-exception-escape): Json's own constructor does not throw
  Path folder;
  Json json;

  Config config() const { return {json, (folder / kConfigFile).string()}; }
};

AdapterFiles find_adapter(const std::string& name) {
  const Path folder = resolve_model(name, ModelFiles::weights);
  if (!std::filesystem::exists(folder / kConfigFile))
    fail_input("{}: holds no {}. Name an adapter's folder; a whole model goes with --model.", name,
               kConfigFile);
  return {folder, read_json_object(folder / kConfigFile)};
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
  Model model = Model::load(choice.model.empty() ? base_of(adapter->config()) : choice.model);
  if (choice.quantize) quantize(model.graph(), *choice.quantize);
  apply_prompt_style(model, choice.prompt_style);
  return model;
}

void apply_adapter(Model& model, const AdapterFiles& adapter, const ModelChoice& choice) {
  const Path& folder = adapter.folder;
  const Json& json = adapter.json;
  const Config config = adapter.config();
  if (config.text("peft_type") != "LORA") config.refuse("peft_type", "Lathe loads LORA adapters only.");
  if (config.text("bias", "none") != "none")
    config.refuse("bias", "Lathe loads adapters whose biases are frozen.");
  config.refuse_if_set({"use_dora", "use_qalora", "rank_pattern", "alpha_pattern", "modules_to_save",
                        "lora_bias", "layer_replication", "trainable_token_indices", "target_parameters",
                        "alora_invocation_tokens", "arrow_config", "use_bdlora"});
  // The other ways to initialise change the base weights, which this adapter would then not fit.
  if (const Json how = json.value("init_lora_weights", Json());
      how.is_string() && how != "gaussian" && how != "eva" && how != "orthogonal") {
    config.refuse("init_lora_weights",
                  "this adapter needs changed base weights. Convert it to plain LoRA with PEFT.");
  }

  TensorFiles file = read_safetensors(folder / kWeightFile);
  const int64_t rank = config.count("r", 8);
  const auto divisor =
      config.flag("use_rslora", false) ? std::sqrt(static_cast<double>(rank)) : static_cast<double>(rank);
  const auto scale = static_cast<float>(config.number("lora_alpha", 8) / divisor);
  // A plain list says which tensors must be there. Patterns and exclusions only narrow the set, so the file
  // decides.
  const bool listed = json.value("target_modules", Json()).is_array() && !config.has("layers_to_transform") &&
                      !config.is_set("exclude_modules");
  const std::vector<std::string> targets =
      listed ? config.texts("target_modules") : std::vector<std::string>{};
  const size_t first = model.graph().parameters.size();
  add_lora(model.graph(), {.rank = rank,
                           .scale_of =
                               [&](const std::string& module) {
                                 const bool adapted = listed
                                                          ? is_targeted(module, targets)
                                                          : file.tensors.contains("base_model.model." +
                                                                                  module + ".lora_A.weight");
                                 return adapted ? std::optional(scale) : std::nullopt;
                               },
                           .trained = false});
  match_tensors(std::span(model.graph().parameters).subspan(first), file.tensors,
                (folder / kWeightFile).string(),
                fmt::format("Check that the adapter was made for {}.", model.name));

  if (const auto base = file.metadata.find(kBaseKey);
      !choice.any_base && base != file.metadata.end() && base->second != fingerprint(model.tensors)) {
    fail_input(
        "{}: this adapter was trained on {}, and the weights of {} are not those. Use that model, or pass "
        "--any-base to go ahead.",
        folder.string(), config.text("base_model_name_or_path", "another model"), model.name);
  }
  model.tensors.merge(file.tensors);
  if (choice.prompt_style.empty()) apply_prompt_style(model, saved_prompt_style(folder).value_or(""));
}

}  // namespace

void add_adapter(Model& model, const LoraOptions& options) {
  const std::vector<std::string> targets = targets_of(model.graph(), options),
                                 modules = adaptable_modules(model.graph());
  for (const std::string& target : targets) {
    if (std::none_of(modules.begin(), modules.end(),
                     [&](const std::string& module) { return is_named_by(module, target); })) {
      fail_input("--lora-targets {}: no linear layer in this model's blocks has that name. It has {}.",
                 target, fmt::join(module_kinds(model.graph()), ", "));
    }
  }
  const auto scale = static_cast<float>(options.alpha / static_cast<double>(options.rank));
  add_lora(model.graph(), {options.rank, static_cast<float>(options.dropout), [&](const std::string& module) {
                             return is_targeted(module, targets) ? std::optional(scale) : std::nullopt;
                           }});
}

void save_adapter(const Model& model, const LoraOptions& options, const ParameterStore& store,
                  const Path& folder) {
  save_prompt_style(model.text, folder);
  save_trained(store, folder / kWeightFile, {{kBaseKey, fingerprint(model.tensors)}});
  const std::vector<Parameter>& parameters = model.graph().parameters;
  const bool transposed = std::any_of(parameters.begin(), parameters.end(), [](const Parameter& p) {
    return !p.trained && p.pieces.front().transposed;
  });
  const size_t at = std::filesystem::exists(model.name) ? std::string::npos : model.name.find('@');
  write_json(folder / kConfigFile,
             {{"peft_type", "LORA"},
              {"task_type", "CAUSAL_LM"},
              {"base_model_name_or_path", model.name.substr(0, at)},
              {"revision", at == std::string::npos ? Json() : Json(model.name.substr(at + 1))},
              {"r", options.rank},
              {"lora_alpha", options.alpha == std::floor(options.alpha) ? Json(std::llround(options.alpha))
                                                                        : Json(options.alpha)},
              {"lora_dropout", options.dropout},
              {"target_modules", targets_of(model.graph(), options)},
              {"bias", "none"},
              {"fan_in_fan_out", transposed},
              {"inference_mode", true}});
}

Model load_with_adapter(const ModelChoice& choice) {
  if (choice.adapter.empty()) return load_base(choice, nullptr);
  const AdapterFiles adapter = find_adapter(choice.adapter);
  Model model = load_base(choice, &adapter);
  apply_adapter(model, adapter, choice);
  return model;
}

AdaptedModel load_with_adapters(const ModelChoice& choice, const std::vector<std::string>& adapters) {
  std::vector<AdapterFiles> files(adapters.size());
  std::transform(adapters.begin(), adapters.end(), files.begin(), find_adapter);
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
