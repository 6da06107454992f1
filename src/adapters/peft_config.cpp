#include "adapters/peft_config.h"

#include <algorithm>
#include <cmath>
#include <sstream>

#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"
#include "text/pattern.h"

namespace lathe {
namespace {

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

Pattern pattern_of(const Config& config, const std::string& key, const std::string& expression) {
  try {
    return Pattern::regex(expression);
  } catch (const InputError& error) {
    config.refuse(key, error.what());
  }
}

// A string is a regular expression for the whole name, and a list holds endings. "all-linear" means the
// blocks.
ModuleTest read_modules(const AdapterFiles& adapter, const std::string& key) {
  const Config config = adapter.config();
  if (!adapter.json->value(key, Json()).is_string())
    return [names = config.texts(key)](const std::string& module) { return is_named_by(module, names); };
  const std::string text = config.text(key);
  return [pattern = pattern_of(config, key, text == "all-linear" ? R"(\.\d+\.)" : "\\A(?:" + text + ")\\z")](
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
    return adapter.weights.tensors.contains(kPeftPrefix + module + ".lora_A.weight");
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
  adapter.config().section(key);  // refuses anything but an object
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
  refuse_other_keys(
      adapter,
      {"r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "target_modules", "exclude_modules",
       "layers_to_transform", "layers_pattern", "bias", "init_lora_weights", "use_dora", "modules_to_save",
       "trainable_token_indices", "ensure_weight_tying", "target_parameters",
       // These matter only to training, or beside a setting that is refused.
       "lora_dropout", "fan_in_fan_out", "merge_weights", "runtime_config", "megatron_core",
       "qalora_group_size", "eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config",
       "velora_config", "megatron_config"});
  if (config.text("bias", "none") != "none")
    config.refuse("bias", "Lathe loads adapters whose biases are frozen.");
  // The other ways to initialise change the base weights, which this adapter would then not fit.
  if (const Json how = adapter.json->value("init_lora_weights", Json());
      how.is_string() && how != "gaussian" && how != "eva" && how != "orthogonal") {
    config.refuse("init_lora_weights",
                  "this adapter needs changed base weights. Convert it to plain LoRA with PEFT.");
  }
}

}  // namespace

// Other trainers leave settings of their own in the file, which PEFT ignores too. PEFT and its forks turn
// their variants on with use_NAME or NAME_config.
void refuse_other_keys(const AdapterFiles& adapter, Keys own) {
  const Keys common = {"peft_type",      "task_type",   "base_model_name_or_path", "revision", "peft_version",
                       "inference_mode", "auto_mapping"};
  const Keys unsupported = {"lora_bias", "layer_replication", "target_parameters", "alora_invocation_tokens"};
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

bool is_named_by(const std::string& module, const std::vector<std::string>& targets) {
  return std::any_of(targets.begin(), targets.end(), [&](const std::string& target) {
    return module == target || module.ends_with("." + target);
  });
}

LoraConfig read_lora_config(const AdapterFiles& adapter) {
  check_lora(adapter);
  const Config config = adapter.config();
  LoraConfig lora{.is_dora = config.flag("use_dora", false),
                  .ties_weights = config.flag("ensure_weight_tying", false)};
  lora.is_saved = [names = config.texts("modules_to_save")](const std::string& module) {
    return std::any_of(names.begin(), names.end(), [&](const std::string& name) {
      return ("." + module + ".").find("." + name + ".") != std::string::npos;
    });
  };
  lora.is_target = [is_saved = lora.is_saved, is_target = read_targets(adapter)](const std::string& module) {
    return is_target(module) && !is_saved(module);
  };
  lora.rank_of = [config, key_of = read_exceptions(adapter, "rank_pattern")](const std::string& module) {
    const std::optional<std::string> key = key_of(module);
    return key ? config.section("rank_pattern").count(*key) : config.count("r", 8);
  };
  lora.scale_of = [config, rank_of = lora.rank_of,
                   key_of = read_exceptions(adapter, "alpha_pattern")](const std::string& module) {
    const std::optional<std::string> key = key_of(module);
    const double alpha = key ? config.section("alpha_pattern").number(*key) : config.number("lora_alpha", 8),
                 rank = static_cast<double>(rank_of(module));
    return static_cast<float>(alpha / (config.flag("use_rslora", false) ? std::sqrt(rank) : rank));
  };
  return lora;
}

std::vector<TokenId> trainable_tokens(const AdapterFiles& adapter, const std::string& module,
                                      bool is_embedding) {
  const char* key = "trainable_token_indices";
  const Json indices = adapter.json->value(key, Json());
  if (!indices.is_object()) return is_embedding ? adapter.config().ids(key) : std::vector<TokenId>();
  for (const auto& entry : indices.items()) {
    if (is_named_by(module, {entry.key()})) return adapter.config().section(key).ids(entry.key());
  }
  return {};
}

}  // namespace lathe
