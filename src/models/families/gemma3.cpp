// Gemma 3 has four norms of 1 + w in each block. Most layers slide, and those have a RoPE table of their own.
#include <cmath>
#include <utility>

#include "models/families/gemma.h"
#include "models/layers/rope.h"

namespace lathe {
namespace {

Architecture build_gemma3(const Config& given) {
  const Config config = given.with_defaults(R"({
      "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
      "num_attention_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096,
      "rope_theta": 1e6, "rope_local_base_freq": 1e4})");
  DecoderSpec spec = read_gemma_spec(config, NormWeight::plus_one);
  const int64_t width = spec.layers.front().attention.heads.width;
  spec.rope = read_rope_of_kind(config, "full_attention", "rope_theta", width, spec.context_length);
  spec.local_rope =
      read_rope_of_kind(config, "sliding_attention", "rope_local_base_freq", width, spec.context_length);
  const std::vector<bool> slides =
      read_sliding_layers(config, std::ssize(spec.layers), config.count("sliding_window_pattern", 6));
  for (size_t i = 0; i < slides.size(); ++i) {
    AttentionSpec& attention = spec.layers[i].attention;
    attention.scale = static_cast<float>(1 / std::sqrt(config.positive("query_pre_attn_scalar", 256)));
    if (!slides[i]) continue;
    attention.window = config.count("sliding_window");
    attention.rope = RopeChoice::local;
  }
  return build_llama_like(std::move(spec), [](const Scope& s, Value x, Value angles, const LayerSpec& layer) {
    return gemma_block(s, x, layer, [&](const Scope& inner, Value h) {
      return self_attention(inner, h, angles, layer.attention);
    });
  });
}

}  // namespace

DecoderSpec read_gemma_spec(const Config& config, NormWeight norm_weight) {
  config.refuse_if_set({"attn_logit_softcapping"});
  DecoderSpec spec = read_llama_sizes(config, {.key_value = 4, .width = 256});
  check_rotary_heads(config, spec.layers.front().attention.heads);
  read_llama_biases(config, /*in_mlp=*/false, spec);
  spec.tied = config.flag("tie_word_embeddings", true);
  spec.final_norm = {NormKind::rms, static_cast<float>(config.number("rms_norm_eps", 1e-6)), norm_weight};
  spec.embedding_scale = std::sqrt(static_cast<float>(spec.width));
  if (config.has("final_logit_softcapping"))
    spec.logit_cap = static_cast<float>(config.positive("final_logit_softcapping"));
  for (LayerSpec& layer : spec.layers) {
    layer.norm = spec.final_norm;
    layer.attention.head_norm_epsilon = layer.norm.epsilon;
    layer.attention.head_norm_weight = norm_weight;
    layer.mlp.activation = {config.activation("hidden_activation", "gelu_pytorch_tanh"), /*gated=*/true};
  }
  return spec;
}

Value gemma_block(const Scope& s, Value x, const LayerSpec& layer,
                  const std::function<Value(const Scope&, Value)>& self_attend) {
  Value h = self_attend(s / "self_attn", norm(s / "input_layernorm", x, layer.norm));
  h = norm(s / "post_attention_layernorm", h, layer.norm);
  x = residual(s / "self_attn", x, h, layer.residual_dropout);
  h = mlp(s / "mlp", norm(s / "pre_feedforward_layernorm", x, layer.norm), layer.mlp);
  h = norm(s / "post_feedforward_layernorm", h, layer.norm);
  return residual(s / "mlp", x, h, layer.residual_dropout);
}

extern const Family kGemma3{"gemma3_text", build_gemma3};

}  // namespace lathe
