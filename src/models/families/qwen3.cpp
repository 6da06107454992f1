// Qwen3 is LLaMA with an RMS norm on each query and key head.
#include <utility>

#include "models/families/llama.h"

namespace lathe {
namespace {

Architecture build_qwen3(const Config& config) {
  DecoderSpec spec = read_llama_spec(config, {.key_value = 32, .width = 128});
  if (config.flag("use_sliding_window", false))
    read_sliding_windows(config, config.index("max_window_layers", 28), spec);
  for (LayerSpec& layer : spec.layers) {
    layer.attention.qkv.bias = layer.attention.output.bias = config.flag("attention_bias", false);
    layer.attention.head_norm_epsilon = layer.norm.epsilon;
  }
  return build_llama_like(std::move(spec));
}

void check_qwen3_for_gguf(const Config& config, const DecoderSpec& spec) {
  check_silu_for_gguf(config, spec);
  if (config.flag("attention_bias", false))
    refuse_for_gguf(config, "attention_bias", "runs Qwen3 without biases");
}

}  // namespace

extern const Family kQwen3{"qwen3", build_qwen3, {"qwen3", kLlamaGgufNames, check_qwen3_for_gguf}};

}  // namespace lathe
