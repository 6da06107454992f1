// Qwen3.5 mixes layers of gated attention with gated delta nets, by default three of those to each.
#include "models/families/qwen3_5.h"

#include <utility>

#include "models/families/llama.h"
#include "models/layers/attention.h"
#include "models/layers/decoder.h"
#include "models/layers/delta_net.h"
#include "models/layers/mlp.h"
#include "models/layers/rope.h"

namespace lathe {
namespace {

// Each head of q_proj holds a query and then the gate of that head's output.
Value gated_attention(const Scope& s, Value x, Value angles, const AttentionSpec& spec) {
  const Heads& heads = spec.heads;
  const int64_t width = heads.width, queries = 2 * heads.query_width(), keys = heads.key_value_width();
  const Value all = linear_group(s, x, {{"q_proj", queries}, {"k_proj", keys}, {"v_proj", keys}}, spec.qkv);
  const Value qkv = gather_columns(s, {{all, 0, width, heads.query, 2 * width}, {all, queries, 2 * keys}});
  const Value gate = gather_columns(s, {{all, width, width, heads.query, 2 * width}});
  const Value gated = sigmoid_gate(s, attend(s, qkv, angles, spec), gate);
  return linear(s / "o_proj", gated, s.graph[x].cols, spec.output);
}

DeltaNetSpec read_delta_net(const Config& config, const LayerSpec& layer) {
  const DeltaHeads heads{config.count("linear_num_key_heads", 16), config.count("linear_num_value_heads", 32),
                         config.count("linear_key_head_dim", 128),
                         config.count("linear_value_head_dim", 128)};
  if (heads.value % heads.key != 0)
    config.refuse("linear_num_key_heads", "it must divide linear_num_value_heads.");
  if (layer.mlp.activation.function != Activation::silu)
    config.refuse("hidden_act", "Lathe's delta net has only silu after its convolution.");
  return {.heads = heads,
          .taps = config.count("linear_conv_kernel_dim", 4),
          .epsilon = layer.norm.epsilon,
          .input = {layer.attention.qkv.init_std},
          .output = {layer.attention.output.init_std}};
}

Architecture build_qwen3_5(const Config& config) {
  return build_qwen3_5_like(read_qwen3_5_spec(config), [](const Scope& s, Value x, const LayerSpec& layer) {
    return mlp(s, x, layer.mlp);
  });
}

}  // namespace

DecoderSpec read_qwen3_5_spec(const Config& given) {
  const Config config =
      given.with_defaults(R"({"max_position_embeddings": 32768, "partial_rotary_factor": 0.25})");
  DecoderSpec spec = read_llama_sizes(config, {.key_value = 4, .width = 256});
  read_llama_norms(config, spec);
  spec.final_norm.weight = NormWeight::plus_one;
  spec.rope = read_partial_rope(config, spec.layers.front().attention.heads.width, spec.context_length);
  const int64_t layers = std::ssize(spec.layers);
  const std::vector<std::string> types =
      read_layer_types(config, layers, {"full_attention", "linear_attention"});
  for (int64_t i = 0; i < layers; ++i) {
    LayerSpec& layer = spec.layers[i];
    layer.norm = spec.final_norm;
    layer.attention.qkv.bias = layer.attention.output.bias = config.flag("attention_bias", false);
    layer.attention.head_norm_epsilon = layer.norm.epsilon;
    layer.attention.head_norm_weight = NormWeight::plus_one;
    if (types.empty() ? (i + 1) % config.count("full_attention_interval", 4) != 0
                      : types[i] == "linear_attention") {
      layer.delta_net = read_delta_net(config, layer);
      layer.attention.rope = RopeChoice::none;
    }
  }
  return spec;
}

Architecture build_qwen3_5_like(DecoderSpec spec, const FeedForward& feed_forward) {
  return build_decoder(std::move(spec), [&](const Scope& s, Value x, Value angles, const LayerSpec& layer) {
    const Scope mixer = s / (layer.delta_net ? "linear_attn" : "self_attn");
    Value h = norm(s / "input_layernorm", x, layer.norm);
    h = layer.delta_net ? gated_delta_net(mixer, h, *layer.delta_net)
                        : gated_attention(mixer, h, angles, layer.attention);
    x = residual(mixer, x, h, layer.residual_dropout);
    h = feed_forward(s / "mlp", norm(s / "post_attention_layernorm", x, layer.norm), layer);
    return residual(s / "mlp", x, h, layer.residual_dropout);
  });
}

extern const Family kQwen3_5{"qwen3_5_text", build_qwen3_5};

}  // namespace lathe
