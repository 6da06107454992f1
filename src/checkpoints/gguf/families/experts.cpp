// The mixtures of experts.
#include <algorithm>

#include "checkpoints/gguf/families/families.h"
#include "checkpoints/gguf/rope.h"

namespace lathe {
namespace {

// llama.cpp keeps all the experts' gates in one tensor and all their up projections in another. In the
// checkpoint they alternate, by expert or else by row.
const ExpertsSpec& describe_experts(GgufNetwork& network, bool alternate_by_row = false) {
  const DecoderSpec& spec = network.spec;
  for (const LayerSpec& layer : spec.layers) {
    if (layer.experts) continue;
    network.refuse(network.config.is_set("mlp_only_layers") ? "mlp_only_layers" : "decoder_sparse_step",
                   "needs experts in every layer");
  }
  const ExpertsSpec& experts = *spec.layers.front().experts;
  const int64_t count = experts.count, width = experts.mlp.width;
  network.add_count("expert_count", count);
  network.add_count("expert_used_count", experts.top);
  network.add_count("expert_feed_forward_length", width);
  const Reordering part = alternate_by_row ? Reordering{count * width, 2} : Reordering{count, 2, width};
  network.rename({{"mlp.gate", "ffn_gate_inp"}, {"mlp.router", "ffn_gate_inp"}});
  auto& rules = network.rules;
  rules["experts.gate_up_proj"] = {
      {"ffn_gate_exps.weight", "ffn_up_exps.weight"}, {count, width, spec.width}, part};
  if (!alternate_by_row) rules["experts.gate_up_proj"].fused_name = "ffn_gate_up_exps.weight";
  rules["experts.gate_up_proj_bias"] = {{"ffn_gate_exps.bias", "ffn_up_exps.bias"}, {count, width}, part};
  rules["experts.down_proj"] = {{"ffn_down_exps.weight"}, {count, spec.width, width}};
  rules["experts.down_proj_bias"] = {{"ffn_down_exps.bias"}, {count, spec.width}};
  return experts;
}

// The arguments are the family's keys for the number of experts and for their width.
void import_experts(GgufConfigReader& reader, const char* count_key, const char* width_key) {
  GgufSettings& s = reader.settings;
  const auto first = [&](const char* name) { return s.by_layer(name, reader.layers).front(); };
  if (std::ranges::count(s.by_layer("expert_used_count", reader.layers), first("expert_used_count")) !=
      reader.layers)
    s.refuse("expert_used_count", "Lathe needs the same number in every layer.");
  if (reader.mlp_widths.front() == 0) reader.config.erase("intermediate_size");
  reader.config.update({{count_key, s.count("expert_count")},
                        {"num_experts_per_tok", first("expert_used_count")},
                        {width_key, first("expert_feed_forward_length")}});
}

}  // namespace

void describe_qwen3_moe(GgufNetwork& network) {
  describe_qwen3(network);
  if (!describe_experts(network).renormalise)
    network.refuse("norm_topk_prob", "always renormalises the chosen experts' weights");
}

void describe_qwen3_5_moe(GgufNetwork& network) {
  describe_qwen3_5(network);
  describe_experts(network);
  network.add_count("expert_shared_feed_forward_length", network.spec.layers.front().mlp.width);
  network.rename({{"shared_expert.gate_proj", "ffn_gate_shexp"},
                  {"shared_expert.up_proj", "ffn_up_shexp"},
                  {"shared_expert.down_proj", "ffn_down_shexp"}});
  network.rules["shared_expert_gate"] = {{"ffn_gate_inp_shexp"}, {network.spec.width}};
}

void describe_gpt_oss(GgufNetwork& network) {
  const DecoderSpec& spec = network.spec;
  if (network.config.number("swiglu_limit", 7) != 7) network.refuse("swiglu_limit", "always clamps at 7");
  if (network.config.number("swiglu_alpha", 1.702) != 1.702)
    network.refuse("swiglu_alpha", "always uses 1.702");
  if (spec.layers.front().attention.window == 0)
    network.refuse("layer_types", "needs this family's first layer to slide");
  describe_experts(network, /*alternate_by_row=*/true);
  network.needs_head = true;
  network.rename({{"post_attention_layernorm", "post_attention_norm"}, {"sinks", "attn_sinks.weight"}});
  if (!spec.layers.front().attention.output.bias)
    network.add_zeros_to_each_block("attn_output.bias", spec.width);
  network.allow_missing_biases({"q_proj", "k_proj", "v_proj"});
  network.add_periodic_windows();
  add_rope(network, {.untruncated = true});
}

void import_qwen3_moe(GgufConfigReader& reader) {
  import_qwen3(reader);
  import_experts(reader, "num_experts", "moe_intermediate_size");
  reader.config["norm_topk_prob"] = true;
}

void import_qwen3_5_moe(GgufConfigReader& reader) {
  import_qwen3_5(reader);
  import_experts(reader, "num_experts", "moe_intermediate_size");
  reader.config["shared_expert_intermediate_size"] =
      reader.settings.count("expert_shared_feed_forward_length");
}

void import_gpt_oss(GgufConfigReader& reader) {
  import_experts(reader, "num_local_experts", "intermediate_size");
  reader.read_windows(2);
  reader.config["rope_parameters"] = reader.rope();
}

}  // namespace lathe
