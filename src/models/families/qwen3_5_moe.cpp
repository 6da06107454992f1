// Qwen3.5, with a mixture of experts and one gated, shared expert in place of each MLP.
#include <utility>

#include "models/families/qwen3_5.h"
#include "models/layers/experts.h"
#include "models/registry.h"

namespace lathe {
namespace {

Architecture build_qwen3_5_moe(const Config& given) {
  const Config config = given.with_defaults(
      R"({"num_key_value_heads": 2, "intermediate_size": 512, "moe_intermediate_size": 512,
          "shared_expert_intermediate_size": 512, "num_experts_per_tok": 8})");
  DecoderSpec spec = read_qwen3_5_spec(config);
  for (LayerSpec& layer : spec.layers) {
    layer.mlp.width = config.count("shared_expert_intermediate_size");
    layer.experts = read_experts(config, 256, "moe_intermediate_size", layer.mlp);
    layer.experts->has_shared_expert = true;
  }
  return build_qwen3_5_like(std::move(spec), experts_or_mlp);
}

}  // namespace

extern const Family kQwen3_5Moe{"qwen3_5_moe_text", build_qwen3_5_moe};

}  // namespace lathe
