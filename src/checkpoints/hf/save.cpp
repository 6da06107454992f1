#include "checkpoints/hf/hf.h"
#include "core/json.h"
#include "models/saved_tensors.h"

namespace lathe {

void save_model(const Model& model, const ParameterStore& store, const Path& folder) {
  save_trained(store, folder / "model.safetensors");
  save_beside_weights(model, DType::f32, folder);
}

Json saved_config(const Model& model, DType weights) {
  Json config = *model.config;
  config["dtype"] = config["torch_dtype"] = weights == DType::bf16  ? "bfloat16"
                                            : weights == DType::f16 ? "float16"
                                                                    : "float32";
  return config;
}

Json saved_generation_config(const Model& model) {
  Json generation = *model.generation_config;
  if (!model.stop_tokens.empty()) generation["eos_token_id"] = model.stop_tokens;
  generation.erase("_from_model_config");  // it would let config.json's single EOS win
  return generation;
}

void save_beside_weights(const Model& model, DType weights, const Path& folder) {
  if (model.text.tokenizer) model.text.tokenizer->save(folder);
  write_json(folder / "generation_config.json", saved_generation_config(model));
  write_json(folder / "config.json", saved_config(model, weights));
}

}  // namespace lathe
