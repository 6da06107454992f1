#include "models/families/llama.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "models/layers/rope.h"

namespace lathe {
namespace {

Architecture build_llama(const Config& config) {
  DecoderSpec spec = read_llama_spec(config, {});
  read_llama_biases(config, /*in_mlp=*/true, spec);
  return build_llama_like(std::move(spec));
}

void check_layer_types(const Config& config, const std::vector<std::string>& known) {
  for (const std::string& kind : config.texts("layer_types")) {
    if (std::find(known.begin(), known.end(), kind) == known.end())
      config.refuse("layer_types",
                    fmt::format("Lathe supports {} in this family.", fmt::join(known, " and ")));
  }
}

}  // namespace

Block llama_block_with(AttentionNames attention_names, MlpNames mlp_names, std::string mlp_module) {
  return [attention_names = std::move(attention_names), mlp_names = std::move(mlp_names),
          mlp_module = std::move(mlp_module)](const Scope& s, Value x, Value angles, const LayerSpec& layer) {
    Value h = norm(s / "input_layernorm", x, layer.norm);
    h = self_attention(s / "self_attn", h, angles, layer.attention, attention_names);
    x = residual(s / "self_attn", x, scale(s / "self_attn", h, layer.residual_scale), layer.residual_dropout);
    h = norm(s / "post_attention_layernorm", x, layer.norm);
    h = mlp(s / mlp_module, h, layer.mlp, mlp_names);
    return residual(s / mlp_module, x, scale(s / mlp_module, h, layer.residual_scale),
                    layer.residual_dropout);
  };
}

Value llama_block(const Scope& s, Value x, Value angles, const LayerSpec& layer) {
  return llama_block_with({}, {})(s, x, angles, layer);
}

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

void read_llama_norms(const Config& config, DecoderSpec& spec) {
  spec.final_norm = {NormKind::rms, static_cast<float>(config.number("rms_norm_eps", 1e-6))};
  const ActivationOp activation{config.activation("hidden_act", "silu"), /*gated=*/true};
  for (LayerSpec& layer : spec.layers) {
    layer.norm = spec.final_norm;
    layer.mlp.activation = activation;
  }
}

DecoderSpec read_llama_spec(const Config& config, const HeadDefaults& defaults) {
  check_layer_types(config, {"full_attention", "sliding_attention"});
  DecoderSpec spec = read_llama_sizes(config, defaults);
  const Heads heads = spec.layers.front().attention.heads;
  check_rotary_heads(config, heads);
  spec.rope = read_rope(config, heads.width, spec.context_length);
  read_llama_norms(config, spec);
  return spec;
}

std::vector<std::string> read_layer_types(const Config& config, int64_t layers,
                                          const std::vector<std::string>& known) {
  check_layer_types(config, known);
  std::vector<std::string> kinds = config.texts("layer_types");
  if (config.has("layer_types") && std::ssize(kinds) != layers)
    config.refuse("layer_types", "expected one for each layer.");
  return kinds;
}

std::vector<bool> read_sliding_layers(const Config& config, int64_t layers, int64_t period) {
  const std::vector<std::string> kinds =
      read_layer_types(config, layers, {"full_attention", "sliding_attention"});
  std::vector<bool> slides(layers);
  for (int64_t i = 0; i < layers; ++i)
    slides[i] = kinds.empty() ? (i + 1) % period != 0 : kinds[i] == "sliding_attention";
  return slides;
}

void read_llama_biases(const Config& config, bool in_mlp, DecoderSpec& spec) {
  for (LayerSpec& layer : spec.layers) {
    layer.attention.qkv.bias = layer.attention.output.bias = config.flag("attention_bias", false);
    layer.mlp.up.bias = layer.mlp.down.bias = in_mlp && config.flag("mlp_bias", false);
  }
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

Architecture build_llama_like(DecoderSpec spec, const Block& block) {
  Architecture architecture = build_decoder(std::move(spec), block);
  architecture.ignored_endings = {"rotary_emb.inv_freq"};
  return architecture;
}

extern const Family kLlama{"llama", build_llama};

}  // namespace lathe
