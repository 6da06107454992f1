// Phi-3 and Phi-4 are LLaMA with fused tensors, partial RoPE and LongRoPE.
#include <utility>

#include "models/families/llama.h"
#include "models/layers/rope.h"

namespace lathe {
namespace {

Architecture build_phi3(const Config& given) {
  const Config config = given.with_defaults(
      R"({"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5})");
  DecoderSpec spec = read_llama_sizes(config, {});
  read_llama_norms(config, spec);
  const Heads heads = spec.layers.front().attention.heads;
  check_rotary_heads(config, heads);
  spec.rope = read_longrope(config, heads.width, spec.context_length);
  for (LayerSpec& layer : spec.layers) {
    layer.attention.window = config.index("sliding_window", 0);
    layer.residual_dropout = config.probability("resid_pdrop", 0);
  }
  return build_llama_like(std::move(spec),
                          llama_block_with({.qkv = {"qkv_proj"}}, {.up = "gate_up_proj", .gate = ""}));
}

}  // namespace

extern const Family kPhi3{"phi3", build_phi3};

}  // namespace lathe
