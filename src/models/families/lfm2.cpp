// LFM2 has a gated short convolution in place of attention in most layers.
#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "graph/convolution.h"
#include "models/families/llama.h"
#include "models/layers/attention.h"
#include "models/layers/decoder.h"
#include "models/layers/mlp.h"
#include "models/layers/rope.h"

namespace lathe {
namespace {

constexpr const char* kLfm2Defaults =
    R"({"vocab_size": 65536, "hidden_size": 2560, "intermediate_size": 12288,
    "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 128000, "rope_theta": 1e6,
    "tie_word_embeddings": true})";

// out_proj(C * conv(B * x)), where in_proj gives B, C and x.
Value short_conv(const Scope& s, Value x, const ShortConvSpec& spec) {
  const int64_t width = s.graph[x].cols;
  const Value projected = linear(s / "in_proj", x, 3 * width, spec.input);
  const Value mixed =
      causal_conv(s / "conv", projected, {.channels = width, .taps = spec.taps, .gated = true},
                  spec.input.bias, spec.input.init_std);
  return linear(s / "out_proj", mixed, width, spec.output);
}

Value lfm2_block(const Scope& s, Value x, Value angles, const LayerSpec& layer) {
  const Scope mixer = s / (layer.short_conv ? "conv" : "self_attn");
  Value h = norm(s / "operator_norm", x, layer.norm);
  h = layer.short_conv
          ? short_conv(mixer, h, *layer.short_conv)
          : self_attention(mixer, h, angles, layer.attention,
                           {.output = "out_proj", .query_norm = "q_layernorm", .key_norm = "k_layernorm"});
  x = residual(mixer, x, h, layer.residual_dropout);
  h = norm(s / "ffn_norm", x, layer.norm);
  h = mlp(s / "feed_forward", h, layer.mlp, {.up = "w3", .down = "w2", .gate = "w1"});
  return residual(s / "feed_forward", x, h, layer.residual_dropout);
}

int64_t lfm2_mlp_width(const Config& config) {
  int64_t width = config.count("block_ff_dim", config.count("intermediate_size"));
  if (!config.flag("block_auto_adjust_ff_dim", true)) return width;
  width = 2 * width / 3;
  if (!config.is_null("block_ffn_dim_multiplier")) {
    const double scaled = config.number("block_ffn_dim_multiplier", 1) * static_cast<double>(width);
    if (scaled > INT32_MAX) config.refuse("block_ffn_dim_multiplier", "it makes the MLP too wide.");
    width = round_up(static_cast<int64_t>(scaled), config.count("block_multiple_of", 256));
  }
  if (width == 0) config.refuse("block_auto_adjust_ff_dim", "it leaves the MLP no width.");
  return width;
}

Architecture build_lfm2(const Config& given) {
  const Config config = given.with_defaults(kLfm2Defaults);
  DecoderSpec spec = read_llama_sizes(config, {.key_value = 8});
  const Heads heads = spec.layers.front().attention.heads;
  check_rotary_heads(config, heads);
  spec.rope = read_rope(config, heads.width, spec.context_length);
  spec.tied = config.flag("tie_embedding", spec.tied);
  spec.final_norm = {NormKind::rms, static_cast<float>(config.number("norm_eps", 1e-5))};

  const std::vector<std::string> kinds =
      read_layer_types(config, std::ssize(spec.layers), {"full_attention", "conv"});
  const std::vector<int32_t> attending = config.ids("full_attn_idxs");
  const int64_t taps = config.count("conv_L_cache", 3), mlp_width = lfm2_mlp_width(config);
  if (taps > kMostTaps) config.refuse("conv_L_cache", fmt::format("Lathe runs up to {} taps.", kMostTaps));
  const bool bias = config.flag("conv_bias", false);
  for (int32_t i = 0; i < std::ssize(spec.layers); ++i) {
    LayerSpec& layer = spec.layers[i];
    layer.norm = spec.final_norm;
    layer.mlp.width = mlp_width;
    layer.mlp.activation = {Activation::silu, /*gated=*/true};
    layer.attention.head_norm_epsilon = layer.norm.epsilon;
    layer.attention.dropout = 0;  // transformers has none in this family, whatever the config says
    const bool convolves = kinds.empty()
                               ? config.has("full_attn_idxs") && std::ranges::count(attending, i) == 0
                               : kinds[i] == "conv";
    if (!convolves) continue;
    layer.short_conv = {taps, {layer.attention.qkv.init_std, bias}, {layer.attention.output.init_std, bias}};
    layer.attention.rope = RopeChoice::none;
  }
  return build_decoder(std::move(spec), lfm2_block, {.final_norm = "embedding_norm"});
}

}  // namespace

extern const Family kLfm2{"lfm2", build_lfm2};

}  // namespace lathe
