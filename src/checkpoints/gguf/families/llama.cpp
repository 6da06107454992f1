// LLaMA and the families that are close to it.
#include <cmath>

#include "checkpoints/gguf/families/families.h"
#include "checkpoints/gguf/rope.h"

namespace lathe {

void describe_llama(GgufNetwork& network) {
  network.require_silu();
  network.interleave_rotary_rows();
  network.allow_missing_biases({"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"});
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

void import_llama(GgufConfigReader& reader) {
  reader.config["attention_bias"] = reader.has_any({"attn_q.bias", "attn_output.bias"});
  reader.config["mlp_bias"] = reader.has_any({"ffn_up.bias", "ffn_down.bias"});
  reader.config["rope_parameters"] = reader.rope();
}

void import_qwen2(GgufConfigReader& reader) { reader.config["rope_parameters"] = reader.rope(); }

void import_qwen3(GgufConfigReader& reader) { import_qwen2(reader); }

void import_phi3(GgufConfigReader& reader) {
  GgufSettings& s = reader.settings;
  reader.config["rope_parameters"] = reader.rope();
  reader.config["original_max_position_embeddings"] =
      s.count("rope.scaling.original_context_length", reader.context_length);
  if (const int64_t window = s.index("attention.sliding_window", 0)) reader.config["sliding_window"] = window;
}

void import_granite(GgufConfigReader& reader) {
  GgufSettings& s = reader.settings;
  Json& config = reader.config;
  const auto unless_zero = [&](const char* name, double fallback) {
    return s.number(name, 0) == 0 ? fallback : s.number(name);
  };
  import_llama(reader);
  config["embedding_multiplier"] = unless_zero("embedding_scale", 1);
  config["residual_multiplier"] = unless_zero("residual_scale", 1);
  config["attention_multiplier"] = unless_zero("attention.scale", 1 / std::sqrt(reader.head_width));
  config["logits_scaling"] = s.positive("logit_scale");
  // llama.cpp's converter writes these for a hybrid that has neither Mamba layers nor experts.
  s.ignore({"ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.inner_size", "ssm.time_step_rank",
            "expert_shared_feed_forward_length"});
  if (s.flag("rope.scaling.finetuned", true)) return;
  // Only the hybrid can do without RoPE.
  config.update({{"model_type", "granitemoehybrid"},
                 {"architectures", Json::array({"GraniteMoeHybridForCausalLM"})},
                 {"position_embedding_type", "nope"},
                 {"num_local_experts", 0},
                 {"mamba_n_heads", 1},
                 {"shared_intermediate_size", reader.mlp_widths.front()}});
  reader.set_layer_types(std::vector<bool>(reader.layers), "");
}

void import_smollm3(GgufConfigReader& reader) {
  reader.config["rope_parameters"] = reader.rope();
  Json& rotates = reader.config["no_rope_layers"] = Json::array();
  for (const bool flag : reader.settings.layer_pattern("attention.rope_pattern", reader.layers, 4))
    rotates.push_back(flag ? 1 : 0);
}

// Olmo 2 is Olmo 3 without windows.
void import_olmo3(GgufConfigReader& reader) {
  reader.read_windows(4);
  const Json rope = reader.rope();
  reader.set_rope_by_kind(rope, rope["rope_theta"].get<double>());
}

void import_ministral3(GgufConfigReader& reader) {
  GgufSettings& s = reader.settings;
  Json rope = reader.rope();
  const double beta = s.number("attention.temperature_scale", 0);
  const int64_t period = s.count("rope.scaling.original_context_length", reader.context_length);
  const char* key = "original_max_position_embeddings";
  if (beta != 0 && rope.value(key, period) != period)
    s.refuse("rope.scaling.original_context_length", "rope_freqs.weight was made for another length.");
  rope["llama_4_scaling_beta"] = beta;
  if (!rope.contains(key)) rope[key] = period;
  reader.config["rope_parameters"] = std::move(rope);
}

}  // namespace lathe
