// Lathe's own config, for mixes of parts that transformers has no model for. Tensors have LLaMA's names.
#include "models/layers/rope.h"
#include "models/layers/transformer.h"

namespace lathe {
namespace {

// The first `rotary_dim` / 2 pairs of a head turn as if they were all of it, and the others stand still.
RopeTableOp read_partial_rope(const Config& config, const TransformerParts& c) {
  check_rotary_heads(config, c.heads);
  const int64_t turning = config.count("rotary_dim", c.heads.width);
  if (turning % 2 != 0 || turning > c.heads.width)
    config.refuse("rotary_dim", "expected an even number up to head_dim.");
  RopeTableOp rope = read_rope(config, turning, c.context_length);
  rope.frequencies.resize(c.heads.width / 2);
  return rope;
}

}  // namespace

Architecture read_custom(const Config& config) {
  if (config.count("format_version") != kCustomVersion)
    config.refuse("format_version", "a newer Lathe wrote this model. Update Lathe.");
  TransformerParts c = read_shared_parts(config, 0, config.count("head_dim"));
  const std::string norm = config.text("norm"), positions = config.text("positions");
  if (norm != "layernorm" && norm != "rmsnorm") config.refuse("norm", "expected layernorm or rmsnorm.");
  if (positions != "rope" && positions != "learned" && positions != "none")
    config.refuse("positions", "expected rope, learned or none.");
  c.norm = {norm == "rmsnorm" ? NormKind::rms : NormKind::layer,
            static_cast<float>(config.number("norm_eps"))};
  c.learned_positions = positions == "learned";
  if (positions == "rope") c.rope = read_partial_rope(config, c);
  c.activation = {config.activation("hidden_act", ""), config.flag("gated", false)};
  c.qkv_bias = c.output_bias = c.mlp_bias = config.flag("bias", false);
  return build_transformer(c);
}

}  // namespace lathe
