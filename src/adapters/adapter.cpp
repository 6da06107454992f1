#include "adapters/adapter.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "adapters/adapter_kinds.h"
#include "chat/prompt_style.h"
#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"
#include "graph/passes/adapt.h"
#include "graph/passes/llama_adapter.h"
#include "models/saved_tensors.h"

namespace lathe {
namespace {

// In the weight file's metadata, where PEFT does not look. A new way to fingerprint needs a new key.
constexpr const char* kBaseKey = "lathe_base_fingerprint_v1";
constexpr const char* kQuantizationKey = "lathe_base_quantization_v1";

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

// A model of one or two layers has a prompt in its last.
PromptPlan usual_prompts(const Graph& graph) {
  return {.first_layer = std::min(PromptPlan{}.first_layer, attention_layers(graph) - 1)};
}

// The narrowest type in which the frozen matrices are held, or nothing if none is quantized.
std::string quantization_of(const Graph& graph) {
  std::optional<DType> narrowest;
  for (const Parameter& parameter : graph.parameters) {
    if (parameter.quantized && narrowest != DType::int4) narrowest = parameter.quantized;
  }
  return narrowest ? std::string(name_of(*narrowest)) : "";
}

Json lora_settings(const Graph& graph, const LoraOptions& options) {
  const bool transposed =
      std::any_of(graph.parameters.begin(), graph.parameters.end(),
                  [](const Parameter& p) { return !p.trained && p.pieces.front().transposed; });
  return {{"r", options.rank},
          {"lora_alpha", options.alpha == std::floor(options.alpha) ? Json(std::llround(options.alpha))
                                                                    : Json(options.alpha)},
          {"lora_dropout", options.dropout},
          {"target_modules", targets_of(graph, options)},
          {"bias", "none"},
          {"fan_in_fan_out", transposed},
          {"inference_mode", true}};
}

Json prompt_settings(const Graph& graph) {
  const PromptPlan plan = usual_prompts(graph);
  return {{"format_version", kLlamaAdapterVersion},
          {"prompt_length", plan.length},
          {"first_layer", plan.first_layer}};
}

}  // namespace

void add_adapter(Model& model, const LoraOptions& options) {
  const std::vector<std::string> targets = targets_of(model.graph(), options),
                                 modules = adaptable_modules(model.graph());
  for (const std::string& target : targets) {
    if (std::none_of(modules.begin(), modules.end(),
                     [&](const std::string& module) { return is_named_by(module, {target}); })) {
      fail_input("--lora-targets {}: no linear layer in this model's blocks has that name. It has {}.",
                 target, fmt::join(module_kinds(model.graph()), ", "));
    }
  }
  const auto scale = static_cast<float>(options.alpha / static_cast<double>(options.rank));
  add_lora(model.graph(), {options.rank, static_cast<float>(options.dropout), [&](const std::string& module) {
                             return is_named_by(module, targets) ? std::optional(scale) : std::nullopt;
                           }});
  model.adapter = AdapterKind::lora;
}

void add_prompts(Model& model, bool version_2) {
  PromptPlan plan = usual_prompts(model.graph());
  plan.rescales = version_2;
  add_llama_adapter(model.graph(), plan);
  model.adapter = version_2 ? AdapterKind::llama_adapter_v2 : AdapterKind::llama_adapter;
}

bool is_mergeable(const Model& model) {
  return model.adapter == AdapterKind::none || model.adapter == AdapterKind::lora;
}

void save_adapter(const Model& model, const LoraOptions& options, const ParameterStore& store,
                  const Path& folder) {
  const Graph& graph = model.graph();
  save_prompt_style(model.text, folder);
  std::map<std::string, std::string> metadata{{kBaseKey, fingerprint(model.tensors)}};
  if (const std::string type = quantization_of(graph); !type.empty()) metadata[kQuantizationKey] = type;
  save_trained(store, folder / kAdapterWeightFile, metadata);
  const bool lora = model.adapter == AdapterKind::lora;
  const size_t at = std::filesystem::exists(model.name) ? std::string::npos : model.name.find('@');
  Json config{{"peft_type", lora                                             ? "LORA"
                            : model.adapter == AdapterKind::llama_adapter_v2 ? kLlamaAdapterV2Type
                                                                             : kLlamaAdapterType},
              {"task_type", "CAUSAL_LM"},
              {"base_model_name_or_path", model.name.substr(0, at)},
              {"revision", at == std::string::npos ? Json() : Json(model.name.substr(at + 1))}};
  config.update(lora ? lora_settings(graph, options) : prompt_settings(graph));
  write_json(folder / kAdapterConfigFile, config);
}

void attach_adapter(Model& model, AdapterFiles& adapter, bool any_base) {
  const size_t first = model.graph().parameters.size();
  model.adapter = add_described_parameters(model.graph(), adapter);
  const TensorFiles& file = adapter.weights;
  match_tensors(std::span(model.graph().parameters).subspan(first), file.tensors,
                (file.tensors.empty() ? adapter.origin : file.tensors.begin()->second.path).string(),
                fmt::format("Check that the adapter was made for {}.", model.name));

  if (const auto base = file.metadata.find(kBaseKey);
      !any_base && base != file.metadata.end() && base->second != fingerprint(model.tensors)) {
    fail_input(
        "{}: this adapter was trained on {}, and the weights of {} are not those. Use that model, or pass "
        "--any-base to go ahead.",
        adapter.origin.string(), adapter.config().text("base_model_name_or_path", "another model"),
        model.name);
  }
  if (const auto type = file.metadata.find(kQuantizationKey);
      type != file.metadata.end() && type->second != quantization_of(model.graph())) {
    note(fmt::format("{} was trained with --quantize {}, so its results differ a little without that.",
                     adapter.origin.string(), type->second));
  }
  for (const auto& [name, tensor] : file.tensors) model.tensors[name] = tensor;
}

}  // namespace lathe
