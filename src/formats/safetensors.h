#pragma once

#include "formats/stored_tensor.h"

namespace lathe {

// Maps one file, after checking every size and offset.
TensorFiles read_safetensors(const Path& path);

// Maps model.safetensors or the shards that its index lists, or failing those, pytorch_model.bin or its
// shards.
TensorFiles read_model_weights(const Path& folder);

// The shard files that an index lists, sorted. None of them leaves the index's folder.
std::vector<std::string> read_shard_names(const Path& index);

struct TensorToWrite {
  std::string name;
  DType dtype;
  std::vector<int64_t> shape;
  std::function<void(void* bytes)> fill;
};

// Holds one tensor in memory at a time and publishes the file atomically. Adds format = "pt" to `metadata`.
void write_safetensors(const Path& path, const std::vector<TensorToWrite>& tensors,
                       const std::map<std::string, std::string>& metadata = {});

}  // namespace lathe
