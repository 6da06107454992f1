#include "models/architecture.h"

#include "models/families/lstm.h"
#include "models/layers/transformer.h"

namespace lathe {

int64_t read_layer_count(const Config& config, const std::string& key) {
  // Building the graph takes memory for each layer before any weight has been checked.
  if (config.count(key) > 4096) config.refuse(key, "Lathe supports up to 4096 layers.");
  return config.count(key);
}

Architecture read_architecture(const Config& config) {
  if (config.is_set("quantization_config")) {
    config.refuse("quantization_config",
                  "Lathe cannot read weights quantized by other tools. Use the original model.");
  }
  config.refuse_if_set({"use_bidirectional_attention", "add_cross_attention", "pruned_heads"});
  if (!config.flag("is_causal", true)) config.refuse("is_causal", "Lathe runs causal models only.");
  const std::string type = config.text("model_type");
  if (type == "llama" || type == "mistral" || type == "qwen2" || type == "qwen3") return read_llama(config);
  if (type == "gpt2") return read_gpt2(config);
  if (type == kLstmType) return read_lstm(config);
  if (type == kCustomType) return read_custom(config);
  config.refuse("model_type", "Lathe supports llama, mistral, qwen2, qwen3 and gpt2.");
}

}  // namespace lathe
