// Qwen2 is LLaMA with biases on the queries, keys and values.
#include <utility>

#include "models/families/llama.h"

namespace lathe {
namespace {

Architecture build_qwen2(const Config& config) {
  DecoderSpec spec = read_llama_spec(config, {.key_value = 32});
  if (config.flag("use_sliding_window", false))
    read_sliding_windows(config, config.index("max_window_layers", 28), spec);
  for (LayerSpec& layer : spec.layers) layer.attention.qkv.bias = true;
  return build_llama_like(std::move(spec));
}

}  // namespace

extern const Family kQwen2{"qwen2", build_qwen2};

}  // namespace lathe
