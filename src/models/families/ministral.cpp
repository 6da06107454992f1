// Ministral is Mistral with a choice of window for each layer. Ministral 3 scales its queries up at far
// positions.
#include <utility>

#include "models/families/llama.h"

namespace lathe {
namespace {

Architecture build_ministral(const Config& given) {
  const Config config = given.with_defaults(R"({"max_position_embeddings": 131072})");
  DecoderSpec spec = read_llama_spec(config, {.key_value = 8});
  read_sliding_windows(config, 0, spec);
  return build_llama_like(std::move(spec));
}

Architecture build_ministral3(const Config& given) {
  const Config config = given.with_defaults(R"({
      "max_position_embeddings": 262144, "rms_norm_eps": 1e-5,
      "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1, "mscale_all_dim": 1,
                          "original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1}})");
  DecoderSpec spec = read_llama_spec(config, {.key_value = 8, .width = 128});
  const Config rope = config.section(config.is_set("rope_scaling") ? "rope_scaling" : "rope_parameters");
  const auto beta = static_cast<float>(rope.number("llama_4_scaling_beta"));
  for (LayerSpec& layer : spec.layers) {
    AttentionSpec& attention = layer.attention;
    attention.window = config.index("sliding_window", 0);
    if (beta == 0) continue;
    attention.query_scale =
        QueryScaleOp{beta, rope.count("original_max_position_embeddings", spec.context_length),
                     attention.heads.query_width()};
  }
  return build_llama_like(std::move(spec));
}

}  // namespace

extern const Family kMinistral{"ministral", build_ministral};
extern const Family kMinistral3{"ministral3", build_ministral3};

}  // namespace lathe
