// Qwen3, with a mixture of experts in place of most or all of its MLPs.
#include <algorithm>
#include <utility>

#include "models/families/llama.h"
#include "models/layers/experts.h"

namespace lathe {
namespace {

Architecture build_qwen3_moe(const Config& given) {
  const Config config = given.with_defaults(
      R"({"intermediate_size": 6144, "moe_intermediate_size": 768, "num_experts_per_tok": 8,
          "max_position_embeddings": 32768, "sliding_window": 4096})");
  DecoderSpec spec = read_llama_spec(config, {.key_value = 4});
  const int64_t step = config.count("decoder_sparse_step", 1);
  const std::vector<int32_t> dense = config.ids("mlp_only_layers");
  const bool has_experts = config.index("num_experts", config.index("num_local_experts", 1)) > 0;
  for (int64_t i = 0; i < std::ssize(spec.layers); ++i) {
    LayerSpec& layer = spec.layers[i];
    layer.attention.qkv.bias = layer.attention.output.bias = config.flag("attention_bias", false);
    layer.attention.head_norm_epsilon = layer.norm.epsilon;
    // Unlike Qwen3's, the window is for every layer.
    if (config.flag("use_sliding_window", false) && config.has("sliding_window"))
      layer.attention.window = config.count("sliding_window");
    if (!has_experts || (i + 1) % step != 0 || std::count(dense.begin(), dense.end(), i) > 0) continue;
    layer.experts = read_experts(config, 128, "moe_intermediate_size", layer.mlp);
    layer.experts->renormalise = config.flag("norm_topk_prob", false);
  }
  return build_llama_like(std::move(spec), experts_block);
}

}  // namespace

extern const Family kQwen3Moe{"qwen3_moe", build_qwen3_moe};

}  // namespace lathe
