// SmolLM3 is LLaMA with no RoPE in some layers.
#include <utility>

#include "models/families/llama.h"

namespace lathe {
namespace {

Architecture build_smollm3(const Config& given) {
  const Config config = given.with_defaults(
      R"({"max_position_embeddings": 32768, "rope_theta": 2e6, "tie_word_embeddings": true})");
  DecoderSpec spec = read_llama_spec(config, {.key_value = 4});
  read_llama_biases(config, /*in_mlp=*/true, spec);
  const int64_t layers = std::ssize(spec.layers), interval = config.count("no_rope_layer_interval", 4);
  // Despite its name, the list has a 1 for each layer that rotates.
  const std::vector<double> listed = config.numbers("no_rope_layers");
  if (config.has("no_rope_layers") && std::ssize(listed) < layers)
    config.refuse("no_rope_layers", "expected one for each layer.");
  const std::vector<bool> marked = read_sliding_layers(config, layers, 1);
  const bool may_slide = config.flag("use_sliding_window", false) && config.has("sliding_window");
  for (int64_t i = 0; i < layers; ++i) {
    AttentionSpec& attention = spec.layers[i].attention;
    const bool rotates = listed.empty() ? (i + 1) % interval != 0 : listed[i] != 0;
    if (!rotates) attention.rope = RopeChoice::none;
    if (config.has("layer_types") ? marked[i] : may_slide && !rotates)
      attention.window = config.count("sliding_window");
  }
  return build_llama_like(std::move(spec));
}

}  // namespace

extern const Family kSmolLm3{"smollm3", build_smollm3};

}  // namespace lathe
