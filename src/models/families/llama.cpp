// LLaMA, and the families that differ from it in a setting or two: Mistral, Qwen2 and Qwen3.
#include "models/layers/rope.h"
#include "models/layers/transformer.h"

namespace lathe {
namespace {

std::vector<int64_t> read_windows(const Config& config, const std::string& type, int64_t layers) {
  std::vector<int64_t> windows(layers);
  if (type == "llama" || config.is_null("sliding_window")) return windows;
  if (type != "mistral" && !config.flag("use_sliding_window", false)) return windows;
  const std::vector<std::string> kinds = config.texts("layer_types");
  if (config.has("layer_types") && std::ssize(kinds) != layers)
    config.refuse("layer_types", "expected one for each layer.");
  const int64_t first = type == "mistral" ? 0 : config.index("max_window_layers", 28);
  for (int64_t layer = 0; layer < layers; ++layer) {
    if (kinds.empty() ? layer >= first : kinds[layer] == "sliding_attention")
      windows[layer] = config.count("sliding_window", 4096);
  }
  return windows;
}

}  // namespace

Architecture read_llama(const Config& config) {
  const std::string type = config.text("model_type");
  for (const std::string& kind : config.texts("layer_types")) {
    if (kind != "full_attention" && kind != "sliding_attention")
      config.refuse("layer_types", "Lathe supports full_attention and sliding_attention.");
  }
  const int64_t usual_kv_heads = type == "llama" || config.is_null("num_key_value_heads") ? 0
                                 : type == "mistral"                                      ? 8
                                                                                          : 32;
  TransformerParts c = read_shared_parts(config, usual_kv_heads, type == "qwen3" ? 128 : 0);
  check_rotary_heads(config, c.heads);
  c.windows = read_windows(config, type, c.layers);
  c.rope = read_rope(config, c.heads.width, c.context_length);
  c.norm = {NormKind::rms, static_cast<float>(config.number("rms_norm_eps", 1e-6))};
  c.output_bias = (type == "llama" || type == "qwen3") && config.flag("attention_bias", false);
  c.qkv_bias = c.output_bias || type == "qwen2";
  c.mlp_bias = type == "llama" && config.flag("mlp_bias", false);
  c.activation = {config.activation("hidden_act", "silu"), true};
  c.head_norm = type == "qwen3";
  Architecture architecture = build_transformer(c);
  architecture.ignored_endings = {"rotary_emb.inv_freq"};
  return architecture;
}

}  // namespace lathe
