#pragma once

#include <optional>

#include "checkpoints/hf/hf.h"

// Meta's and lit-llama's .pth files, as the model that transformers would call "llama".
namespace lathe {

// Whether `path` is a file that torch.save() wrote, or is named like one.
bool is_torch_checkpoint(const Path& path);

// `path` if it is such a file, or the one in that folder, unless the folder also holds a model of
// transformers.
std::optional<Path> find_llama_checkpoint(const Path& path);

// The shape comes from the tensors, so they are mapped whatever is `needed`.
Model read_llama_checkpoint(const Path& file, ModelFiles needed);

// What the two layouts' readers give.
struct ConvertedLlama {
  NamedTensors tensors;  // as transformers has them
  int64_t heads = 0, head_width = 0;
  std::shared_ptr<Json> settings;  // those keys of a config.json that no tensor tells
};

inline constexpr const char* kMetaEmbedding = "tok_embeddings.weight";
inline constexpr const char* kLitLlamaEmbedding = "transformer.wte.weight";

// `tensors` are those of `file`, which may be any of the shards.
ConvertedLlama convert_meta(const Path& file, const NamedTensors& tensors);
ConvertedLlama convert_lit_llama(const Path& file, const NamedTensors& tensors);

// Refuses one that is missing, empty or not a matrix.
const StoredTensor& required_matrix(const NamedTensors& tensors, std::string_view name, const Path& file);

}  // namespace lathe
