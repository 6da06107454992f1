#include "checkpoints/hf/hf.h"
#include "core/json.h"
#include "core/progress.h"
#include "models/saved_tensors.h"
#include "models/wrappers.h"

namespace lathe {

void save_model(const Model& model, const ParameterReader& read, const Path& folder) {
  save_weights(model, tensors_to_write(model.graph().parameters, true, DType::f32, read), folder);
  save_beside_weights(model, DType::f32, folder);
}

void save_weights(const Model& model, std::vector<TensorToWrite> tensors, const Path& folder) {
  const CheckpointLayout& layout = model.checkpoint;
  for (TensorToWrite& tensor : tensors) {
    const auto stored = layout.stored_names.find(tensor.name);
    if (stored != layout.stored_names.end()) tensor.name = stored->second;
  }
  for (const auto& [name, other] : layout.other_tensors) {
    if (!other.dtype) {
      warn(fmt::format("{} is left out, because Lathe does not write its type, {}.", name, other.dtype_name));
      continue;
    }
    if (other.dtype == DType::blocks) {
      tensors.push_back({name, DType::f32, other.shape,
                         [tensor = other](void* to) { tensor.read(0, tensor.size(), to, DType::f32); }});
      continue;
    }
    tensors.push_back({name, *other.dtype, other.shape, [tensor = other](void* to) {
                         std::string buffer;
                         const std::string_view bytes = tensor.rows(0, tensor.row_count(), buffer);
                         bytes.copy(static_cast<char*>(to), bytes.size());
                         tensor.release();
                       }});
  }
  if (model.architecture.is_wrapped && layout.other_tensors.empty())
    note(fmt::format("{} holds only the text model, so the result has no weights for images or sound.",
                     model.name));
  write_safetensors(folder / "model.safetensors", tensors);
}

Json saved_config(const Model& model, DType weights) {
  Json config = *model.config;
  config.erase("quantization_config");  // weights are saved unpacked
  config["dtype"] = config["torch_dtype"] = weights == DType::bf16  ? "bfloat16"
                                            : weights == DType::f16 ? "float16"
                                                                    : "float32";
  if (is_wrapper(Config(config, model.name))) {
    config["text_config"].erase("quantization_config");
    for (const char* key : {"dtype", "torch_dtype"}) {
      if (config["text_config"].contains(key)) config["text_config"][key] = Json(config["dtype"]);
    }
  }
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
