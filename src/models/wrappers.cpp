#include "models/wrappers.h"

#include <algorithm>

#include "core/json.h"

namespace lathe {
namespace {

struct Wrapper {
  std::string_view type, text_type;  // the second is the default
  // Whether AutoModelForCausalLM builds the text model alone, and not the whole multimodal one.
  bool loads_as_text = false;
};

constexpr Wrapper kWrappers[] = {
    {"gemma3", "gemma3_text"}, {"gemma4", "gemma4_text"},         {"gemma4_unified", "gemma4_unified_text"},
    {"mistral3", "mistral"},   {"qwen3_5", "qwen3_5_text", true}, {"qwen3_5_moe", "qwen3_5_moe_text", true}};

const Wrapper* wrapper_of(const Config& config) {
  const std::string type = config.text("model_type");
  const auto found = std::find_if(std::begin(kWrappers), std::end(kWrappers),
                                  [&](const Wrapper& wrapper) { return wrapper.type == type; });
  return found == std::end(kWrappers) ? nullptr : found;
}

}  // namespace

bool is_wrapper(const Config& config) { return wrapper_of(config) != nullptr; }

Config text_config(const Config& config) {
  const Wrapper* wrapper = wrapper_of(config);
  if (!wrapper) return config;
  if (!config.has("text_config")) config.refuse("text_config", "expected the settings of the text model.");
  const Config inner = config.section("text_config");
  Json text = inner.json();
  text["model_type"] = inner.text("model_type", std::string(wrapper->text_type));
  // The head belongs to the class that is built.
  const char* tied = "tie_word_embeddings";
  if (config.has(tied) && !(wrapper->loads_as_text && inner.has(tied))) text[tied] = config.flag(tied, false);
  if (wrapper->type == "gemma3") text.erase("final_logit_softcapping");  // and that class has no cap
  if (config.has("eos_token_id")) text["eos_token_id"] = config.ids("eos_token_id");
  return Config::of(std::move(text), inner.file());
}

void wrap(Architecture& a, const Config& wrapper) {
  a.is_wrapped = true;
  if (wrapper_of(wrapper)->loads_as_text) return;
  const std::string prefix = "model.language_model.";
  const auto rename = [&](std::string& name) {
    if (name.starts_with(a.optional_prefix)) name.replace(0, a.optional_prefix.size(), prefix);
  };
  for (Parameter& parameter : a.graph.parameters) {
    for (Piece& piece : parameter.pieces) rename(piece.name);
  }
  for (Node& node : a.graph.nodes) rename(node.name);
  a.optional_prefix = prefix;
}

std::optional<std::string> name_in_graph(const Architecture& a, const std::string& name) {
  if (name == a.old_head_name) return "lm_head.weight";
  if (name.starts_with("lm_head.")) return name;
  if (name.starts_with("language_model.lm_head.")) return name.substr(name.find('.') + 1);
  for (const std::string_view prefix :
       {"model.language_model.", "language_model.model.", "language_model."}) {
    if (name.starts_with(prefix)) return a.optional_prefix + name.substr(prefix.size());
  }
  if (name.starts_with("mtp.")) return {};  // the layers of multi-token prediction
  if (!a.is_wrapped) return name;
  // The text model's own names, as in an adapter that was trained on it alone.
  for (const char* start : {"model.layers.", "model.embed_tokens", "model.norm.", "model.per_layer_"}) {
    if (name.starts_with(start)) return a.optional_prefix + name.substr(name.find('.') + 1);
  }
  return {};
}

}  // namespace lathe
