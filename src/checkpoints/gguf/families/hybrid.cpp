// The families that have recurrent layers beside attention.
#include <algorithm>
#include <cmath>

#include "checkpoints/gguf/families/families.h"
#include "checkpoints/gguf/rope.h"

namespace lathe {
namespace {

// In the checkpoint, a key head serves consecutive value heads. In llama.cpp the key heads take turns.
void deal_value_heads(GgufNetwork& network, const DeltaHeads& heads) {
  const int64_t group = heads.value / heads.key;
  const auto deal = [=](std::span<float> values) {
    swap_axes(values, heads.key, group, std::ssize(values) / heads.value);
  };
  for (const char* ending : {"in_proj_z", "in_proj_b", "in_proj_a", "A_log", "dt_bias"})
    network.edit(ending, deal);
  for (const char* ending : {"in_proj_qkv", "conv1d"}) {
    network.edit(ending, [=](std::span<float> values) {
      deal(values.last(values.size() / heads.qkv_width() * heads.values_width()));
    });
  }
  network.edit("out_proj",
               [=](std::span<float> values) { swap_axes(values, heads.key, group, heads.value_width); });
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
  network.edit("A_log", [](std::span<float> values) {
    for (float& value : values) value = -std::exp(value);
  });
  deal_value_heads(network, heads);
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

}  // namespace lathe
