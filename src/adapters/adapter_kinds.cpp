#include "adapters/adapter_kinds.h"

#include <algorithm>
#include <cmath>
#include <sstream>

#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"
#include "graph/passes/adapt.h"
#include "graph/passes/llama_adapter.h"
#include "ops/nn/linear.h"
#include "text/pattern.h"

namespace lathe {
namespace {

using Keys = std::initializer_list<std::string_view>;
using ModuleTest = std::function<bool(const std::string& module)>;

bool lists(Keys keys, const std::string& key) {
  return std::find(keys.begin(), keys.end(), key) != keys.end();
}

// Whether it was saved by a PEFT whose options are not all known here.
bool is_from_later_peft(const AdapterFiles& adapter) {
  constexpr std::pair kKnownVersion{0, 22};
  const Json version = adapter.json->value("peft_version", Json());
  std::pair<int, int> number;
  char dot = 0;
  std::istringstream text(version.is_string() ? version.get<std::string>() : "");
  return text >> number.first >> dot >> number.second && number > kKnownVersion;
}

// Other trainers leave settings of their own in the file, which PEFT ignores too. PEFT and its forks turn
// their variants on with use_NAME or NAME_config.
void refuse_other_keys(const AdapterFiles& adapter, Keys own) {
  const Keys common = {"peft_type",      "task_type",   "base_model_name_or_path", "revision", "peft_version",
                       "inference_mode", "auto_mapping"};
  const Keys unsupported = {"modules_to_save",         "lora_bias",         "layer_replication",
                            "trainable_token_indices", "target_parameters", "alora_invocation_tokens"};
  for (const auto& entry : adapter.json->items()) {
    const std::string& key = entry.key();
    if (lists(common, key) || lists(own, key) || !adapter.config().is_set(key)) continue;
    if (lists(unsupported, key) || key.starts_with("use_") || key.ends_with("_config") ||
        is_from_later_peft(adapter)) {
      adapter.config().refuse(
          key,
          "Lathe does not support this setting. If it changes the result, merge the adapter "
          "into its base with PEFT and pass that as --model. If not, remove it.");
    }
    warn(fmt::format("{}: \"{}\" is not a setting of PEFT, and is ignored.", adapter.config_file, key));
  }
}

Pattern pattern_of(const Config& config, const std::string& key, const std::string& expression) {
  try {
    return Pattern::regex(expression);
  } catch (const InputError& error) {
    config.refuse(key, error.what());
  }
}

// A string is a regular expression for the whole name, and a list holds endings.
ModuleTest read_modules(const AdapterFiles& adapter, const std::string& key) {
  const Config config = adapter.config();
  if (!adapter.json->value(key, Json()).is_string())
    return [names = config.texts(key)](const std::string& module) { return is_named_by(module, names); };
  const std::string text = config.text(key);
  return [pattern = pattern_of(config, key, text == "all-linear" ? "" : "\\A(?:" + text + ")\\z")](
             const std::string& module) { return pattern.find(module).has_value(); };
}

// Whether a module is in one of "layers_to_transform".
ModuleTest read_layers(const AdapterFiles& adapter) {
  const Config config = adapter.config();
  std::vector<std::string> numbers;
  for (const Json& item : adapter.json->value("layers_to_transform", Json())) {
    if (!item.is_number_integer())
      config.refuse("layers_to_transform", "expected a layer's index or a list of them.");
    numbers.push_back(to_line(item));
  }
  if (numbers.empty()) return [](const std::string&) { return true; };
  std::vector<Pattern> patterns;
  for (const std::string& stack :
       config.is_set("layers_pattern") ? config.texts("layers_pattern") : std::vector<std::string>{"[^.]*"})
    patterns.push_back(
        pattern_of(config, "layers_pattern", R"(\A(?:|.*?\.)(?:)" + stack + R"()\.\K\d+(?=\.))"));
  return [=](const std::string& module) {
    for (const Pattern& pattern : patterns) {
      if (const auto at = pattern.find(module))
        return std::count(numbers.begin(), numbers.end(), module.substr(at->begin, at->end - at->begin)) > 0;
    }
    return false;
  };
}

ModuleTest read_targets(const AdapterFiles& adapter) {
  // PEFT has defaults for each family, and writes them out when it saves.
  const ModuleTest has_tensors = [&](const std::string& module) {
    return adapter.weights.tensors.contains("base_model.model." + module + ".lora_A.weight");
  };
  const ModuleTest targeted =
      adapter.config().has("target_modules") ? read_modules(adapter, "target_modules") : has_tensors;
  // A module that is listed by its full name is adapted in any layer.
  const std::vector<std::string> listed = adapter.config().texts("target_modules");
  return [=, excluded = read_modules(adapter, "exclude_modules"),
          in_layers = read_layers(adapter)](const std::string& module) {
    return !excluded(module) && targeted(module) &&
           (in_layers(module) || std::count(listed.begin(), listed.end(), module) > 0);
  };
}

// Gives, for a module, the first key of "rank_pattern" or "alpha_pattern" that matches the end of its name.
std::function<std::optional<std::string>(const std::string&)> read_exceptions(const AdapterFiles& adapter,
                                                                              const std::string& key) {
  std::vector<std::pair<std::string, Pattern>> patterns;
  const Json section = adapter.json->value(key, Json());
  for (const auto& entry : section.items())
    patterns.emplace_back(entry.key(),
                          pattern_of(adapter.config(), key, R"(\A(?:.*\.)?(?:)" + entry.key() + ")\\z"));
  return [patterns](const std::string& module) -> std::optional<std::string> {
    for (const auto& [name, pattern] : patterns) {
      if (pattern.find(module)) return name;
    }
    return {};
  };
}

void check_lora(const AdapterFiles& adapter) {
  const Config config = adapter.config();
  refuse_other_keys(adapter,
                    {"r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "target_modules",
                     "exclude_modules", "layers_to_transform", "layers_pattern", "bias", "init_lora_weights",
                     // These matter only to training, or beside a setting that is refused.
                     "lora_dropout", "fan_in_fan_out", "merge_weights", "runtime_config", "megatron_core",
                     "qalora_group_size", "eva_config", "loftq_config", "corda_config", "astra_config",
                     "lora_ga_config", "velora_config", "megatron_config", "ensure_weight_tying"});
  if (config.text("bias", "none") != "none")
    config.refuse("bias", "Lathe loads adapters whose biases are frozen.");
  // The other ways to initialise change the base weights, which this adapter would then not fit.
  if (const Json how = adapter.json->value("init_lora_weights", Json());
      how.is_string() && how != "gaussian" && how != "eva" && how != "orthogonal") {
    config.refuse("init_lora_weights",
                  "this adapter needs changed base weights. Convert it to plain LoRA with PEFT.");
  }
  for (const auto& entry : adapter.weights.tensors) {
    const std::string& name = entry.first;
    if (name.find(".lora_embedding_") == name.npos && name.find(".lm_head.lora_") == name.npos) continue;
    config.refuse(
        "target_modules",
        fmt::format("Lathe does not support LoRA on an embedding or on lm_head ({}). Merge the adapter "
                    "into its base with PEFT, and pass the result as --model.",
                    name));
  }
}

void add_peft_lora(Graph& graph, const AdapterFiles& adapter) {
  check_lora(adapter);
  const Config config = adapter.config(), ranks = config.section("rank_pattern"),
               alphas = config.section("alpha_pattern");
  const ModuleTest is_target = read_targets(adapter);
  const auto rank_key = read_exceptions(adapter, "rank_pattern"),
             alpha_key = read_exceptions(adapter, "alpha_pattern");
  const auto rank_of = [&](const std::string& module) {
    const std::optional<std::string> key = rank_key(module);
    return key ? ranks.count(*key) : config.count("r", 8);
  };
  const auto scale_of = [&](const std::string& module) -> std::optional<float> {
    if (!is_target(module)) return {};
    const std::optional<std::string> key = alpha_key(module);
    const double alpha = key ? alphas.number(*key) : config.number("lora_alpha", 8),
                 rank = static_cast<double>(rank_of(module));
    return static_cast<float>(alpha / (config.flag("use_rslora", false) ? std::sqrt(rank) : rank));
  };
  add_lora(graph, {.scale_of = scale_of, .trained = false, .rank_of = rank_of});
}

// PEFT adds the prompt's share after the output projection, so a bias there counts twice.
bool has_output_bias(const Graph& graph) {
  return std::any_of(graph.nodes.begin(), graph.nodes.end(), [&](const Node& node) {
    if (!node.is<LinearOp>() || !node.get<LinearOp>().bias) return false;
    return graph.nodes[graph.producer_of(node.get<LinearOp>().x)].is<AttentionOp>();
  });
}

void add_adaption_prompt(Graph& graph, AdapterFiles& adapter) {
  const Config config = adapter.config();
  refuse_other_keys(adapter, {"adapter_len", "adapter_layers", "target_modules"});
  if (has_output_bias(graph))
    config.refuse("peft_type",
                  "on a model whose attention has an output bias, PEFT computes something other than "
                  "LLaMA-Adapter. Run it with PEFT.");
  const int64_t layers = attention_layers(graph), adapted = config.count("adapter_layers");
  if (adapted > layers)
    config.refuse("adapter_layers", fmt::format("the model has only {} layers of attention.", layers));
  const size_t first = graph.parameters.size();
  add_llama_adapter(
      graph, {.length = config.count("adapter_len"), .first_layer = layers - adapted, .trained = false});
  for (Parameter& parameter : std::span(graph.parameters).subspan(first)) {
    const std::string stem = "base_model.model." + module_of(parameter.pieces[0]) + ".adaption_";
    if (parameter.role == Parameter::Role::vector) {
      // Every head reads the layer's one gate.
      parameter.pieces.clear();
      for (int64_t head = 0; head < parameter.cols; ++head)
        parameter.pieces.push_back({stem + "gate", 0, 1, head, 1});
      continue;
    }
    const auto found = adapter.weights.tensors.find(parameter.pieces[0].name = stem + "prompt");
    if (found != adapter.weights.tensors.end() &&
        found->second.shape == std::vector<int64_t>{1, parameter.rows, parameter.cols})
      found->second.shape = {parameter.rows, parameter.cols};
  }
}

void add_own_adapter(Graph& graph, const AdapterFiles& adapter, bool rescales) {
  const Config config = adapter.config();
  if (config.count("format_version") != kLlamaAdapterVersion)
    config.refuse("format_version",
                  fmt::format("this Lathe reads version {}. Use a newer one.", kLlamaAdapterVersion));
  refuse_other_keys(adapter, {"format_version", "prompt_length", "first_layer"});
  const PromptPlan plan{config.count("prompt_length"), config.index("first_layer", PromptPlan{}.first_layer),
                        rescales, false};
  add_llama_adapter(graph, plan);
}

}  // namespace

bool is_named_by(const std::string& module, const std::vector<std::string>& targets) {
  return std::any_of(targets.begin(), targets.end(), [&](const std::string& target) {
    return module == target || module.ends_with("." + target);
  });
}

AdapterKind add_described_parameters(Graph& graph, AdapterFiles& adapter) {
  const std::string type = adapter.config().text("peft_type");
  if (type == "LORA") {
    add_peft_lora(graph, adapter);
    return AdapterKind::lora;
  }
  if (type == "ADAPTION_PROMPT") {
    add_adaption_prompt(graph, adapter);
    return AdapterKind::llama_adapter;
  }
  if (type != kLlamaAdapterType && type != kLlamaAdapterV2Type)
    adapter.config().refuse("peft_type",
                            "Lathe loads PEFT's LORA and ADAPTION_PROMPT adapters, and its own.");
  add_own_adapter(graph, adapter, type == kLlamaAdapterV2Type);
  return type == kLlamaAdapterV2Type ? AdapterKind::llama_adapter_v2 : AdapterKind::llama_adapter;
}

}  // namespace lathe
