// The families that have recurrent layers beside attention.
#include <algorithm>

#include "checkpoints/gguf/families/families.h"
#include "checkpoints/gguf/rope.h"

namespace lathe {
namespace {

// In the checkpoint, a key head serves consecutive value heads. In llama.cpp the key heads take turns.
void deal_value_heads(GgufNetwork& network, const DeltaHeads& heads, int64_t taps) {
  const int64_t group = heads.value / heads.key, run = heads.value_width,
                values_start = heads.qkv_width() - heads.values_width();
  auto& rules = network.rules;
  for (const char* ending : {"in_proj_b", "in_proj_a", "A_log", "dt_bias"})
    rules.at(ending).rows = {heads.key, group};
  rules.at("in_proj_z").rows = rules.at("out_proj").columns = {heads.key, group, run};
  rules.at("in_proj_qkv").rows = {heads.key, group, run, values_start};
  rules.at("conv1d").rows = {heads.key, group, run * taps, values_start * taps};  // it is a vector
}

void describe_delta_net(GgufNetwork& network, const DeltaNetSpec& net) {
  const DeltaHeads& heads = net.heads;
  if (heads.key_width != heads.value_width)
    network.refuse("linear_value_head_dim", "needs it to equal linear_key_head_dim");
  if (net.taps < 2) network.refuse("linear_conv_kernel_dim", "needs at least 2");
  network.add_count("ssm.conv_kernel", net.taps);
  network.add_count("ssm.state_size", heads.key_width);
  network.add_count("ssm.group_count", heads.key);
  network.add_count("ssm.time_step_rank", heads.value);
  network.add_count("ssm.inner_size", heads.values_width());
  network.rename({{"in_proj_qkv", "attn_qkv"},
                  {"in_proj_z", "attn_gate"},
                  {"in_proj_b", "ssm_beta"},
                  {"in_proj_a", "ssm_alpha"},
                  {"A_log", "ssm_a"},
                  {"dt_bias", "ssm_dt.bias"},
                  {"linear_attn.norm", "ssm_norm"},
                  {"out_proj", "ssm_out"}});
  network.rules["conv1d"] = {{"ssm_conv1d"}, {heads.qkv_width(), net.taps}};
  network.rules.at("A_log").change.negative_exp = true;
  deal_value_heads(network, heads, net.taps);
}

}  // namespace

void describe_qwen3_5(GgufNetwork& network) {
  const DecoderSpec& spec = network.spec;
  network.require_no_biases();
  network.rename({{"post_attention_layernorm", "post_attention_norm"}});
  network.add_one_to_norms();  // before the delta net's norm, whose weight is plain
  const int64_t period = network.period_of([](const LayerSpec& layer) { return !layer.delta_net; });
  if (period == 1 || period > std::ssize(spec.layers))
    network.refuse("layer_types", "needs both kinds of layer in this family");
  network.add_count("full_attention_interval", period);
  describe_delta_net(network, *spec.layers.front().delta_net);
  add_rope(network);
  // Three streams of positions take the frequencies in turn. In text they are equal.
  const auto pairs = static_cast<int32_t>(spec.rope->frequencies.size());
  network.file.add_list(network.key("rope.dimension_sections"),
                        std::vector{(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0});
}

void describe_lfm2(GgufNetwork& network) {
  const DecoderSpec& spec = network.spec;
  network.require_heads_to_fill_width();
  std::optional<ShortConvSpec> conv;
  for (size_t i = 0; i < spec.layers.size(); ++i) {
    if (!spec.layers[i].short_conv) continue;
    conv = spec.layers[i].short_conv;
    network.key_value_heads[i] = 0;  // which is how llama.cpp tells these layers
  }
  if (!conv || std::ranges::max(network.key_value_heads) == 0)
    network.refuse("layer_types", "needs both kinds of layer in this family");
  if (conv->input.bias) network.refuse("conv_bias", "runs this family without biases");
  if (conv->taps < 2) network.refuse("conv_L_cache", "needs at least 2");
  network.add_count("shortconv.l_cache", conv->taps);
  network.rename({{"embedding_norm", "token_embd_norm"},
                  {"operator_norm", "attn_norm"},
                  {"ffn_norm", "ffn_norm"},
                  {"q_layernorm", "attn_q_norm"},
                  {"k_layernorm", "attn_k_norm"},
                  {"self_attn.out_proj", "attn_output"},
                  {"conv.in_proj", "shortconv.in_proj"},
                  {"conv.out_proj", "shortconv.out_proj"},
                  {"w1", "ffn_gate"},
                  {"w3", "ffn_up"},
                  {"w2", "ffn_down"}});
  network.rules["conv.conv"] = {{"shortconv.conv"}, {spec.width, conv->taps}};
  add_rope(network);
}

void import_qwen3_5(GgufConfigReader& reader) {
  GgufSettings& s = reader.settings;
  const int64_t period = s.count("full_attention_interval", 4), width = s.count("ssm.state_size"),
                value_heads = s.count("ssm.time_step_rank");
  reader.set_layer_types(s.layer_pattern("attention.recurrent_layers", reader.layers, period),
                         "linear_attention");
  s.expect("ssm.inner_size", value_heads * width);
  s.ignore({"rope.dimension_sections"});  // in text, the three streams of positions are equal
  reader.config.update({{"linear_conv_kernel_dim", s.count("ssm.conv_kernel")},
                        {"linear_key_head_dim", width},
                        {"linear_value_head_dim", width},
                        {"linear_num_key_heads", s.count("ssm.group_count")},
                        {"linear_num_value_heads", value_heads},
                        {"rope_parameters", reader.rope(/*is_partial=*/true)}});
}

void import_lfm2(GgufConfigReader& reader) {
  std::vector<bool> convolves;
  convolves.reserve(reader.key_value_heads.size());
  for (const int64_t heads : reader.key_value_heads) convolves.push_back(heads == 0);
  reader.set_layer_types(convolves, "conv");
  reader.rename("rms_norm_eps", "norm_eps");
  reader.config.update({{"conv_L_cache", reader.settings.count("shortconv.l_cache")},
                        {"block_auto_adjust_ff_dim", false},
                        {"rope_parameters", reader.rope()}});
}

}  // namespace lathe
