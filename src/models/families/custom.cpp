#include "models/families/custom.h"

#include <utility>

#include "models/families/llama.h"
#include "models/layers/rope.h"

namespace lathe {
namespace {

// The first `rotary_dim` / 2 pairs of a head rotate as if they were the whole head. The others get frequency
// 0.
RopeTableOp read_custom_rope(const Config& config, const Heads& heads, int64_t context_length) {
  check_rotary_heads(config, heads);
  const int64_t rotary_width = config.count("rotary_dim", heads.width);
  if (rotary_width % 2 != 0 || rotary_width > heads.width)
    config.refuse("rotary_dim", "expected an even number up to head_dim.");
  RopeTableOp rope = read_rope(config, rotary_width, context_length);
  rope.frequencies.resize(heads.width / 2);
  return rope;
}

Architecture build_custom(const Config& config) {
  if (config.count("format_version") != kCustomVersion)
    config.refuse("format_version", "a newer Lathe wrote this model. Update Lathe.");
  DecoderSpec spec = read_llama_sizes(config, {.width = config.count("head_dim")});
  const std::string norm = config.text("norm"), positions = config.text("positions");
  if (norm != "layernorm" && norm != "rmsnorm") config.refuse("norm", "expected layernorm or rmsnorm.");
  if (positions != "rope" && positions != "learned" && positions != "none")
    config.refuse("positions", "expected rope, learned or none.");
  spec.final_norm = {norm == "rmsnorm" ? NormKind::rms : NormKind::layer,
                     static_cast<float>(config.number("norm_eps"))};
  spec.learned_positions = positions == "learned";
  if (positions == "rope")
    spec.rope = read_custom_rope(config, spec.layers.front().attention.heads, spec.context_length);
  const ActivationOp activation{config.activation("hidden_act", ""), config.flag("gated", false)};
  const bool bias = config.flag("bias", false);
  for (LayerSpec& layer : spec.layers) {
    layer.norm = spec.final_norm;
    layer.mlp.activation = activation;
    layer.attention.qkv.bias = layer.attention.output.bias = layer.mlp.up.bias = layer.mlp.down.bias = bias;
  }
  return build_llama_like(std::move(spec));
}

}  // namespace

extern const Family kCustom{kCustomType, build_custom};

}  // namespace lathe
