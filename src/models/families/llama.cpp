#include "models/families/llama.h"

#include <utility>

#include "models/layers/attention.h"
#include "models/layers/decoder.h"
#include "models/layers/mlp.h"
#include "models/layers/rope.h"

namespace lathe {
namespace {

Value llama_block(const Scope& s, Value x, Value angles, const LayerSpec& layer) {
  Value h = norm(s / "input_layernorm", x, layer.norm);
  h = self_attention(s / "self_attn", h, angles, layer.attention);
  x = residual(s / "self_attn", x, h, layer.residual_dropout);
  h = norm(s / "post_attention_layernorm", x, layer.norm);
  h = mlp(s / "mlp", h, layer.mlp);
  return residual(s / "mlp", x, h, layer.residual_dropout);
}

Architecture build_llama(const Config& config) {
  DecoderSpec spec = read_llama_spec(config, {});
  for (LayerSpec& layer : spec.layers) {
    layer.attention.qkv.bias = layer.attention.output.bias = config.flag("attention_bias", false);
    layer.mlp.up.bias = layer.mlp.down.bias = config.flag("mlp_bias", false);
  }
  return build_llama_like(std::move(spec));
}

}  // namespace

DecoderSpec read_llama_sizes(const Config& config, const HeadDefaults& defaults) {
  DecoderSpec spec{.vocabulary = config.count("vocab_size"), .width = config.count("hidden_size")};
  LayerSpec layer{.mlp = {config.count("intermediate_size")}};
  const int64_t layers = config.layer_count("num_hidden_layers");
  spec.context_length = config.count("max_position_embeddings", 2048);
  const int64_t query = config.count("num_attention_heads");
  // In transformers, null asks for as many as query heads, whatever the family's default is.
  const bool has_default = defaults.key_value > 0 && !config.is_null("num_key_value_heads");
  const Heads heads{query, config.count("num_key_value_heads", has_default ? defaults.key_value : query),
                    config.count("head_dim", defaults.width > 0 ? defaults.width : spec.width / query)};
  if (query % heads.key_value != 0)
    config.refuse("num_key_value_heads", "it must divide num_attention_heads.");
  spec.tied = config.flag("tie_word_embeddings", false);
  spec.init_std = static_cast<float>(config.number("initializer_range", 0.02));
  layer.attention = {
      .heads = heads, .scale = attention_scale(heads), .dropout = config.probability("attention_dropout", 0)};

  const Config training = config.section(kTrainingKey);
  spec.embedding_dropout = layer.residual_dropout = training.probability("hidden_dropout", 0);
  layer.attention.qkv = layer.mlp.up = {spec.init_std};
  layer.attention.output = layer.mlp.down = {
      training.flag("scale_output_init", false) ? residual_init_std(spec.init_std, layers) : spec.init_std};
  spec.layers.assign(layers, layer);
  return spec;
}

DecoderSpec read_llama_spec(const Config& config, const HeadDefaults& defaults) {
  for (const std::string& kind : config.texts("layer_types")) {
    if (kind != "full_attention" && kind != "sliding_attention")
      config.refuse("layer_types", "Lathe supports full_attention and sliding_attention.");
  }
  DecoderSpec spec = read_llama_sizes(config, defaults);
  const Heads heads = spec.layers.front().attention.heads;
  check_rotary_heads(config, heads);
  spec.rope = read_rope(config, heads.width, spec.context_length);
  spec.final_norm = {NormKind::rms, static_cast<float>(config.number("rms_norm_eps", 1e-6))};
  const ActivationOp activation{config.activation("hidden_act", "silu"), /*gated=*/true};
  for (LayerSpec& layer : spec.layers) {
    layer.norm = spec.final_norm;
    layer.mlp.activation = activation;
  }
  return spec;
}

void read_sliding_windows(const Config& config, int64_t first, DecoderSpec& spec) {
  if (config.is_null("sliding_window")) return;
  const std::vector<std::string> kinds = config.texts("layer_types");
  if (config.has("layer_types") && kinds.size() != spec.layers.size())
    config.refuse("layer_types", "expected one for each layer.");
  for (int64_t i = 0; i < std::ssize(spec.layers); ++i) {
    if (kinds.empty() ? i >= first : kinds[i] == "sliding_attention")
      spec.layers[i].attention.window = config.count("sliding_window", 4096);
  }
}

Architecture build_llama_like(DecoderSpec spec) {
  Architecture architecture = build_decoder(std::move(spec), llama_block);
  architecture.ignored_endings = {"rotary_emb.inv_freq"};
  return architecture;
}

void check_silu_for_gguf(const Config& config, const DecoderSpec& spec) {
  for (const LayerSpec& layer : spec.layers) {
    if (layer.mlp.activation.function != Activation::silu)
      refuse_for_gguf(config, "hidden_act", "runs this family with silu only");
  }
}

extern const Family kLlama{"llama", build_llama, kLlamaGguf};

}  // namespace lathe
