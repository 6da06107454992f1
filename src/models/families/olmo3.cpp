// Olmo 3 has its norms after the sublayers, and one norm across all the query heads and one across the key
// heads.
#include <utility>

#include "models/families/llama.h"
#include "models/layers/rope.h"

namespace lathe {
namespace {

Value olmo3_block(const Scope& s, Value x, Value angles, const LayerSpec& layer) {
  Value h = self_attention(s / "self_attn", x, angles, layer.attention);
  h = norm(s / "post_attention_layernorm", h, layer.norm);
  x = residual(s / "self_attn", x, h, layer.residual_dropout);
  h = norm(s / "post_feedforward_layernorm", mlp(s / "mlp", x, layer.mlp), layer.norm);
  return residual(s / "mlp", x, h, layer.residual_dropout);
}

Architecture build_olmo3(const Config& given) {
  const Config config =
      given.with_defaults(R"({"rms_norm_eps": 1e-5, "rope_theta": 5e5, "sliding_window": 4096})");
  DecoderSpec spec = read_llama_sizes(config, {});
  read_llama_norms(config, spec);
  read_llama_biases(config, /*in_mlp=*/false, spec);
  const Heads heads = spec.layers.front().attention.heads;
  check_rotary_heads(config, heads);
  spec.rope = read_rope_of_kind(config, "full_attention", "rope_theta", heads.width, spec.context_length);
  spec.local_rope =
      read_rope_of_kind(config, "sliding_attention", "rope_theta", heads.width, spec.context_length);
  const std::vector<bool> slides = read_sliding_layers(config, std::ssize(spec.layers), 4);
  for (size_t i = 0; i < slides.size(); ++i) {
    AttentionSpec& attention = spec.layers[i].attention;
    attention.head_norm_epsilon = spec.final_norm.epsilon;
    attention.norms_across_heads = true;
    if (!slides[i]) continue;
    attention.window = config.count("sliding_window");
    attention.rope = RopeChoice::local;
  }
  return build_llama_like(std::move(spec), olmo3_block);
}

}  // namespace

extern const Family kOlmo3{"olmo3", build_olmo3};

}  // namespace lathe
