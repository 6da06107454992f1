#include "adapters/adapter.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "adapters/lora.h"
#include "adapters/lora_targets.h"
#include "adapters/prompt_adapters.h"
#include "adapters/trained_tables.h"
#include "chat/prompt_style.h"
#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"
#include "core/random.h"
#include "graph/passes/adapt.h"
#include "graph/passes/llama_adapter.h"
#include "models/saved_tensors.h"
#include "models/wrappers.h"

namespace lathe {
namespace {

// In the weight file's metadata, where PEFT does not look. A new way to fingerprint needs a new key.
constexpr const char* kBaseKey = "lathe_base_fingerprint_v1";
constexpr const char* kQuantizationKey = "lathe_base_quantization_v1";

std::vector<std::string> targets_of(const Graph& graph, const LoraOptions& options) {
  const bool all = options.targets.empty() || options.targets == std::vector<std::string>{"all-linear"};
  return all ? default_targets(graph) : options.targets;
}

// A model of one or two layers has a prompt in its last.
PromptPlan usual_prompts(const Graph& graph) {
  return {.first_layer = std::min(PromptPlan{}.first_layer, attention_layers(graph) - 1)};
}

Json lora_settings(const Graph& graph, const LoraOptions& options) {
  const bool transposed =
      std::any_of(graph.parameters.begin(), graph.parameters.end(), [](const Parameter& p) {
        return !p.trained && p.role == Parameter::Role::linear && p.pieces.front().transposed;
      });
  Json settings{{"r", options.rank},
                {"lora_alpha", options.alpha == std::floor(options.alpha) ? Json(std::llround(options.alpha))
                                                                          : Json(options.alpha)},
                {"lora_dropout", options.dropout},
                {"target_modules", targets_of(graph, options)},
                {"bias", "none"},
                {"fan_in_fan_out", transposed},
                {"inference_mode", true}};
  describe_expert_targets(graph, settings);
  return settings;
}

Json prompt_settings(const Graph& graph) {
  const PromptPlan plan = usual_prompts(graph);
  return {{"format_version", kLlamaAdapterVersion},
          {"prompt_length", plan.length},
          {"first_layer", plan.first_layer}};
}

// Gives a hash of the values. Refuses NaN, which would spoil every result, and in a server those of other
// adapters too.
uint64_t check_values(const StoredTensor& tensor, const std::string& name) {
  if (!tensor.dtype || *tensor.dtype == DType::i32) {
    fail_input("{}: {} is stored as {}. Lathe reads F32, BF16 and F16: use weights that are not quantized.",
               tensor.path.string(), name, tensor.dtype_name);
  }
  constexpr int64_t kChunk = 1 << 16;
  std::vector<float> values;
  uint64_t hash = hash_text(name);
  for (int64_t first = 0; first < tensor.size(); first += kChunk) {
    values.resize(std::min(kChunk, tensor.size() - first));
    tensor.read(first, std::ssize(values), values.data(), DType::f32);
    for (const float value : values)
      hash = hash * 0x100000001b3 + std::bit_cast<uint32_t>(value);  // FNV's prime
    if (std::all_of(values.begin(), values.end(), [](float value) { return std::isfinite(value); })) continue;
    fail_input(
        "{}: {} holds NaN or infinity, so the run that saved it had diverged. Use an earlier checkpoint, or "
        "train again with a lower learning rate.",
        tensor.path.string(), name);
  }
  tensor.release();
  return hash;
}

// An adapter of a multimodal model names the text model as the class that it was trained in does.
void rename_for_graph(AdapterFiles& adapter, const Architecture& architecture) {
  const std::string prefix = kPeftPrefix;
  int64_t unused = 0;
  for (auto& [key, tensor] : std::exchange(adapter.weights.tensors, {})) {
    const std::optional<std::string> name =
        key.starts_with(prefix) ? name_in_graph(architecture, key.substr(prefix.size())) : "";
    if (name) adapter.weights.tensors[name->empty() ? key : prefix + *name] = std::move(tensor);
    unused += !name;
  }
  if (unused == 0) return;
  warn(fmt::format(
      "{}: {} tensors adapt parts that text does not pass through, such as a vision tower. They are "
      "left out of all results.",
      adapter.origin.string(), unused));
}

}  // namespace

void add_adapter(Model& model, const LoraOptions& options) {
  const std::vector<std::string> targets =
      targeted_modules(model.graph(), targets_of(model.graph(), options));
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

bool adapts_same_modules(const Graph& graph, const std::vector<std::string>& targets) {
  return targeted_modules(graph, targets_of(graph, {.targets = targets})) == adapted_modules(graph);
}

void save_adapter(const Model& model, const LoraOptions& options, const ParameterReader& read,
                  const Path& folder, const AdapterExtras& extras) {
  const Graph& graph = model.graph();
  extras.has_tokenizer ? model.text.tokenizer->save(folder) : save_prompt_style(model.text, folder);
  std::map<std::string, std::string> metadata{
      {kBaseKey, extras.base_fingerprint.empty() ? fingerprint(model.tensors) : extras.base_fingerprint}};
  if (!graph.quantization.empty()) metadata[kQuantizationKey] = graph.quantization;
  std::vector<TensorToWrite> tensors = tensors_to_write(graph.parameters, true, DType::f32, read);
  add_table_tensors(extras, tensors);
  write_safetensors(folder / kAdapterWeightFile, tensors, metadata);

  const bool lora = model.adapter == AdapterKind::lora;
  const size_t at = std::filesystem::exists(model.name) ? std::string::npos : model.name.find('@');
  Json config = extras.config ? *extras.config : Json::object();
  config.update({{"peft_type", lora                                             ? "LORA"
                               : model.adapter == AdapterKind::llama_adapter_v2 ? kLlamaAdapterV2Type
                                                                                : kLlamaAdapterType},
                 {"task_type", "CAUSAL_LM"},
                 {"base_model_name_or_path", model.name.substr(0, at)},
                 {"revision", at == std::string::npos ? Json() : Json(model.name.substr(at + 1))}});
  if (!extras.config) config.update(lora ? lora_settings(graph, options) : prompt_settings(graph));
  // The modules of a vision tower end in the same names.
  if (lora && !extras.config && model.architecture.optional_prefix == "model.language_model.")
    config["exclude_modules"] = R"((?!model\.language_model\.).*)";
  if (lora) {
    // PEFT refuses to load dropout beside bare parameters.
    config["lora_dropout"] = Config(config, "").is_set("target_parameters") ? 0 : options.dropout;
    add_table_settings(extras, config);
  }
  write_json(folder / kAdapterConfigFile, config);
}

AdapterExtras attach_adapter(Model& model, AdapterFiles adapter, AdapterUse use, bool any_base) {
  Json settings = *adapter.json;
  settings.erase("base_model_name_or_path");  // the base may move
  uint64_t hash = hash_text(to_line(settings));
  for (const auto& [name, tensor] : adapter.weights.tensors)
    hash = random_bits(hash, check_values(tensor, name));
  AdapterExtras extras = extras_for(model);
  extras.config = adapter.json;
  extras.identity = fmt::format("{:016x}", hash);
  if (adapter.config().text("peft_type") == "LORA") {
    rename_for_graph(adapter, model.architecture);
    attach_lora(model, adapter, use, extras);
  } else {
    const size_t first = model.graph().parameters.size();
    model.adapter = add_described_prompts(model.graph(), adapter, use == AdapterUse::train);
    if (use == AdapterUse::merge) {
      fail_input(
          "{}: is a LLaMA-Adapter, whose prompts are attended to and cannot be merged into weights. Pass it "
          "as "
          "--adapter to generate, chat, score or serve, or tune with --method lora for a result that "
          "exports.",
          adapter.origin.string());
    }
    match_adapter_tensors(model, first, adapter);
    for (const auto& [name, tensor] : adapter.weights.tensors) model.tensors[name] = tensor;
  }

  const std::map<std::string, std::string>& metadata = adapter.weights.metadata;
  if (const auto base = metadata.find(kBaseKey);
      !any_base && base != metadata.end() && base->second != extras.base_fingerprint) {
    fail_input(
        "{}: this adapter was trained on {}, and the weights of {} are not those. Use that model, or pass "
        "--any-base to go ahead.",
        adapter.origin.string(), adapter.config().text("base_model_name_or_path", "another model"),
        model.name);
  }
  if (const auto type = metadata.find(kQuantizationKey);
      type != metadata.end() && type->second != model.graph().quantization) {
    note(fmt::format("{} was trained with --quantize {}, so its results differ a little without that.",
                     adapter.origin.string(), type->second));
  }
  return extras;
}

}  // namespace lathe
