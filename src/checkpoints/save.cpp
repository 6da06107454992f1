#include "models/saving.h"

#include "core/error.h"
#include "core/json.h"

namespace lathe {
namespace {

namespace fs = std::filesystem;

// `values` is the whole parameter.
void write_piece(const std::vector<float>& values, int64_t stride, const Piece& piece, DType dtype,
                 void* to) {
  const int64_t lines = piece.transposed ? piece.cols : piece.rows, length = piece.rows * piece.cols / lines;
  const float* corner = &values[piece.row * stride + piece.col];
  std::vector<float> column(piece.transposed ? length : 0);
  for (int64_t line = 0; line < lines; ++line) {
    for (int64_t i = 0; i < std::ssize(column); ++i) column[i] = corner[i * stride + line];
    convert(static_cast<char*>(to) + line * length * size_of(dtype), dtype,
            piece.transposed ? column.data() : corner + line * stride, DType::f32, length);
  }
}

}  // namespace

void check_result_folder(const Path& folder, bool adapter, bool may_replace) {
  std::error_code ignored;
  if (fs::exists(folder, ignored) && !fs::is_directory(folder))
    fail_input("{}: is a file. --out names a folder.", folder.string());
  const auto refuse_any = [&](const std::vector<Path>& names, const char* other_remedy) {
    for (const Path& name : names) {
      if (fs::exists(folder / name, ignored))
        fail_input("{}: already holds {}. Choose another --out{}.", folder.string(), name.string(),
                   other_remedy);
    }
  };
  // Weights of another kind would stay beside the new ones, and loaders would mix the two.
  refuse_any({adapter ? "model.safetensors" : "adapter_model.safetensors", "model.safetensors.index.json"},
             "");
  if (may_replace) return;
  refuse_any(adapter ? std::vector<Path>{"adapter_model.safetensors", "adapter_config.json"}
                     : std::vector<Path>{"model.safetensors", "config.json", "generation_config.json"},
             ", or pass --overwrite");
  if (!adapter) refuse_any(Tokenizer::file_names(), ", or pass --overwrite");
}

std::vector<float>& LastParameter::values(int32_t parameter) {
  if (std::exchange(parameter_, parameter) != parameter) {
    values_ = std::vector<float>();  // or two would be held at once
    values_ = read_(parameter);
  }
  return values_;
}

std::vector<TensorToWrite> tensors_to_write(std::span<const Parameter> parameters, bool trained_only,
                                            std::optional<DType> dtype, ParameterReader read) {
  const auto last = std::make_shared<LastParameter>(std::move(read));
  std::vector<TensorToWrite> tensors;
  for (int32_t index = 0; index < std::ssize(parameters); ++index) {
    const Parameter& parameter = parameters[index];
    if (trained_only && !parameter.trained) continue;
    const DType type = dtype.value_or(parameter.stored);
    for (const Piece& piece : parameter.pieces) {
      tensors.push_back({piece.name, type, stored_shape(parameter, piece), [=, &parameter, &piece](void* to) {
                           write_piece(last->values(index), parameter.cols, piece, type, to);
                         }});
    }
  }
  return tensors;
}

void save_trained(const ParameterStore& store, const Path& file,
                  const std::map<std::string, std::string>& metadata) {
  write_safetensors(file,
                    tensors_to_write(store.parameters(), true, DType::f32,
                                     [&](int32_t index) { return store.read(index); }),
                    metadata);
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
