#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <vector>

#include "core/json_fwd.h"
#include "core/os/files.h"

// The files of a training checkpoint. Each safetensors file holds one shard of every trained parameter's
// master weights and moments, whatever the ZeRO stage and the layout, so any ranks can read them.
namespace lathe {

constexpr const char* kCheckpointManifest = "checkpoint.json";
constexpr int64_t kCheckpointVersion = 1;
// The subfolder in which a checkpoint of a whole model has the configs and the tokenizer.
constexpr const char* kCheckpointModelFiles = "model-files";
constexpr std::array<std::string_view, 3> kShardFields{"weights", "mean", "variance"};

struct SavedParameter {
  std::string name;
  int64_t rows = 0, cols = 0;
  int64_t shard_size = 0;  // shard s holds this many elements from s * shard_size on, or as many as are left

  int64_t count_in(int64_t shard) const {
    return std::clamp<int64_t>(rows * cols - shard * shard_size, 0, shard_size);
  }
  std::string tensor_name(size_t field) const { return std::string(kShardFields[field]) + "/" + name; }
};

struct ShardList {
  std::vector<SavedParameter> parameters;
  std::vector<std::string> checksums;  // by shard
};

// Over a shard's tensors in turn: each one's hash is the seed of the next.
class ShardChecksum {
 public:
  void add(const void* bytes, int64_t count);
  std::string text() const;

 private:
  uint64_t hash_ = 0;
};

Path shard_path(const Path& folder, int64_t shard, int64_t shards);

// What is wrong with a shard, or nothing.
std::string fault_in_shard(const Path& folder, const ShardList& list, int64_t shard);

// The text of checkpoint.json: `manifest`, then the list, then a checksum.
std::string seal_manifest(Json manifest, const ShardList& list);
// The reverse. Nothing if the text is not what was written. Throws InputError, naming `file`, for a later
// version.
std::optional<ShardList> open_manifest(const std::string& text, const Path& file, Json& manifest);

}  // namespace lathe
