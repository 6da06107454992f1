// Granite is LLaMA with four multipliers. Of its hybrids, Lathe runs those that have neither Mamba nor
// experts.
#include <utility>

#include "models/families/llama.h"
#include "models/layers/rope.h"

namespace lathe {
namespace {

void read_granite_multipliers(const Config& config, DecoderSpec& spec) {
  spec.embedding_scale = static_cast<float>(config.number("embedding_multiplier", 1));
  spec.logit_scale = static_cast<float>(1 / config.positive("logits_scaling", 1));
  for (LayerSpec& layer : spec.layers) {
    layer.attention.scale = static_cast<float>(config.positive("attention_multiplier", 1));
    layer.residual_scale = static_cast<float>(config.number("residual_multiplier", 1));
  }
}

Architecture build_granite(const Config& config) {
  DecoderSpec spec = read_llama_spec(config, {});
  read_llama_biases(config, /*in_mlp=*/true, spec);
  read_granite_multipliers(config, spec);
  return build_llama_like(std::move(spec));
}

Architecture build_granite_hybrid(const Config& config) {
  DecoderSpec spec = read_llama_sizes(config, {});
  if (read_layer_types(config, std::ssize(spec.layers), {"attention", "full_attention"}).empty())
    config.refuse("layer_types",
                  "all layers are then Mamba's, and Lathe runs only this family's attention layers.");
  if (config.index("num_local_experts", 8) > 0)
    config.refuse("num_local_experts", "Lathe runs this family without experts only.");
  read_llama_norms(config, spec);
  read_llama_biases(config, /*in_mlp=*/false, spec);
  read_granite_multipliers(config, spec);
  if (config.text("position_embedding_type") == "rope") {
    const Heads heads = spec.layers.front().attention.heads;
    check_rotary_heads(config, heads);
    spec.rope = read_rope(config, heads.width, spec.context_length);
  }
  for (LayerSpec& layer : spec.layers) layer.mlp.width = config.count("shared_intermediate_size", 1024);
  return build_llama_like(
      std::move(spec),
      llama_block_with({}, {.up = "input_linear", .down = "output_linear", .gate = ""}, "shared_mlp"));
}

}  // namespace

extern const Family kGranite{"granite", build_granite};
extern const Family kGraniteHybrid{"granitemoehybrid", build_granite_hybrid};

}  // namespace lathe
