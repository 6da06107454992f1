// gpt-oss has attention sinks, biases throughout, and experts with a clamped SwiGLU.
#include <utility>

#include "core/json.h"
#include "models/families/llama.h"
#include "models/layers/experts.h"

namespace lathe {
namespace {

Config with_gpt_oss_defaults(const Config& given) {
  Json json = given.json();
  if (!given.has("rope_parameters") && !given.is_set("rope_scaling")) {
    json["rope_parameters"] = {{"rope_type", "yarn"},
                               {"factor", 32},
                               {"truncate", false},
                               {"original_max_position_embeddings", 4096}};
  }
  json.erase("hidden_act");  // transformers does not read it
  return Config::of(std::move(json), given.file())
      .with_defaults(R"({"head_dim": 64, "rope_theta": 150000, "rms_norm_eps": 1e-5, "sliding_window": 128,
                         "max_position_embeddings": 131072, "num_experts_per_tok": 4})");
}

Architecture build_gpt_oss(const Config& given) {
  const Config config = with_gpt_oss_defaults(given);
  DecoderSpec spec = read_llama_spec(config, {.key_value = 8});
  const std::vector<bool> slides = read_sliding_layers(config, std::ssize(spec.layers), 2);
  for (size_t i = 0; i < slides.size(); ++i) {
    LayerSpec& layer = spec.layers[i];
    layer.attention.qkv.bias = layer.attention.output.bias = config.flag("attention_bias", true);
    layer.attention.sinks = true;
    if (slides[i]) layer.attention.window = config.count("sliding_window");
    for (LinearStyle* style : {&layer.mlp.up, &layer.mlp.down}) style->bias = style->stored_transposed = true;
    ExpertsSpec& experts = layer.experts.emplace(read_experts(config, 128, "intermediate_size", layer.mlp));
    experts.router = "router";
    experts.clamped = {static_cast<float>(config.number("swiglu_alpha", 1.702)),
                       static_cast<float>(config.number("swiglu_limit", 7))};
  }
  return build_llama_like(std::move(spec), experts_block);
}

}  // namespace

extern const Family kGptOss{"gpt_oss", build_gpt_oss};

}  // namespace lathe
