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

}  // namespace

extern const Family kQwen3{"qwen3", build_qwen3};

}  // namespace lathe
