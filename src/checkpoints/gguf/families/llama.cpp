// LLaMA and the families that are close to it.
#include "checkpoints/gguf/families/families.h"
#include "checkpoints/gguf/rope.h"

namespace lathe {

void describe_llama(GgufNetwork& network) {
  network.require_silu();
  network.interleave_rotary_rows();
  add_rope(network, {.divisors = true});
}

void describe_qwen2(GgufNetwork& network) {
  network.require_silu();
  network.require_heads_to_fill_width();
  add_rope(network);
}

void describe_qwen3(GgufNetwork& network) {
  network.require_silu();
  network.require_no_biases();
  add_rope(network);
}

void describe_phi3(GgufNetwork& network) {
  network.require_silu();
  network.require_heads_to_fill_width();
  network.rename({{"qkv_proj", "attn_qkv"}, {"gate_up_proj", "ffn_up"}});
  const RopeTableOp& rope = *network.spec.rope;
  if (rope.long_frequencies.empty()) {
    add_rope(network);
    return;
  }
  const double base = add_rope_for_divisors(network);
  network.add_count("rope.scaling.original_context_length", rope.short_length);
  network.add_vector("rope_factors_short.weight", rope_divisors(rope.frequencies, base));
  network.add_vector("rope_factors_long.weight", rope_divisors(rope.long_frequencies, base));
}

void describe_granite(GgufNetwork& network) {
  const DecoderSpec& spec = network.spec;
  const LayerSpec& layer = spec.layers.front();
  if (spec.embedding_scale == 0) network.refuse("embedding_multiplier", "takes 0 for 1");
  if (layer.residual_scale == 0) network.refuse("residual_multiplier", "takes 0 for 1");
  network.add_real("embedding_scale", spec.embedding_scale);
  network.add_real("residual_scale", layer.residual_scale);
  network.add_real("attention.scale", layer.attention.scale);
  network.add_real("logit_scale", 1 / spec.logit_scale);
  network.rules["input_linear"].names = {"ffn_gate", "ffn_up"};
  network.rename({{"output_linear", "ffn_down"}});
  // In this family the key says whether there is RoPE at all.
  network.file.add_flag(network.key("rope.scaling.finetuned"), spec.rope.has_value());
  spec.rope ? describe_llama(network) : network.require_silu();
}

void describe_smollm3(GgufNetwork& network) {
  network.require_silu();
  network.require_no_biases();
  for (size_t i = 0; i < network.spec.layers.size(); ++i) {
    if ((network.spec.layers[i].attention.rope == RopeChoice::none) == (i % 4 == 3)) continue;
    network.refuse(network.config.has("no_rope_layers") ? "no_rope_layers" : "no_rope_layer_interval",
                   "leaves RoPE out of exactly every fourth layer");
  }
  network.interleave_rotary_rows();
  add_rope(network);
}

void describe_olmo3(GgufNetwork& network) {
  network.require_silu();
  network.require_no_biases();
  network.require_heads_to_fill_width();
  network.needs_head = true;
  network.rename(
      {{"post_attention_layernorm", "post_attention_norm"}, {"post_feedforward_layernorm", "post_ffw_norm"}});
  network.add_periodic_windows();
  const auto base = static_cast<float>(add_rope(network));
  if (network.spec.layers.front().attention.window > 0 &&
      static_cast<float>(unscaled_base(network, *network.spec.local_rope)) != base)
    network.refuse("rope_parameters", "has one rope_theta for both kinds of this family's layers");
}

void describe_ministral3(GgufNetwork& network) {
  network.require_silu();
  network.interleave_rotary_rows();
  const auto& scale = network.spec.layers.front().attention.query_scale;
  if (scale) network.add_real("attention.temperature_scale", scale->beta);
  add_rope(network, {.divisors = true, .original_length = scale ? scale->period : 0});
}

}  // namespace lathe
