#include "formats/checkpoint_shards.h"

#include <xxhash.h>

#include "core/error.h"
#include "core/json.h"
#include "core/tensor.h"
#include "formats/safetensors.h"

namespace lathe {
namespace {

std::string manifest_checksum(const Json& manifest) {
  const std::string text = to_line(manifest);
  return fmt::format("{:016x}", XXH3_64bits(text.data(), text.size()));
}

bool covers_parameters(const ShardList& list) {
  constexpr int64_t kLargestSide = INT32_MAX;
  const int64_t shards = std::ssize(list.checksums);
  return shards > 0 && std::all_of(list.parameters.begin(), list.parameters.end(), [&](const auto& p) {
           return p.rows > 0 && p.cols > 0 && p.rows <= kLargestSide && p.cols <= kLargestSide &&
                  p.shard_size >= ceil_div(p.rows * p.cols, shards) && p.shard_size <= INT64_MAX / shards;
         });
}

}  // namespace

void ShardChecksum::add(const void* bytes, int64_t count) {
  hash_ = XXH3_64bits_withSeed(bytes, count, hash_);
}

std::string ShardChecksum::text() const { return fmt::format("{:016x}", hash_); }

Path shard_path(const Path& folder, int64_t shard, int64_t shards) {
  return folder / fmt::format("shard-{:05}-of-{:05}.safetensors", shard, shards);
}

std::string fault_in_shard(const Path& folder, const ShardList& list, int64_t shard) {
  const Path path = shard_path(folder, shard, std::ssize(list.checksums));
  const std::string name = path.filename().string();
  TensorFiles file;
  try {
    file = read_safetensors(path);
  } catch (const InputError&) {
    return name + " is cut short or cannot be read";
  }
  ShardChecksum checksum;
  for (const SavedParameter& parameter : list.parameters) {
    const int64_t count = parameter.count_in(shard);
    for (size_t field = 0; field < kShardFields.size() && count > 0; ++field) {
      const auto found = file.tensors.find(parameter.tensor_name(field));
      if (found == file.tensors.end() || found->second.dtype != DType::f32 || found->second.size() != count)
        return fmt::format("{} lacks {}", name, parameter.tensor_name(field));
      checksum.add(found->second.bytes.data(), 4 * count);
      found->second.release();
    }
  }
  return checksum.text() == list.checksums[shard] ? "" : name + " fails its checksum";
}

std::string seal_manifest(Json manifest, const ShardList& list) {
  manifest["parameters"] = Json::array();
  for (const SavedParameter& p : list.parameters)
    manifest["parameters"].push_back(
        {{"name", p.name}, {"rows", p.rows}, {"cols", p.cols}, {"stretch", p.shard_size}});
  manifest["shards"] = list.checksums;
  const std::string checksum = manifest_checksum(manifest);
  manifest["checksum"] = checksum;
  return to_indented(manifest, 1);
}

std::optional<ShardList> open_manifest(const std::string& text, const Path& file, Json& manifest) {
  manifest = parse_json_or_null(text);
  try {
    if (const auto version = manifest.at("version").get<int64_t>(); version > kCheckpointVersion) {
      fail_input("{}: is a checkpoint of version {}, and this Lathe reads up to {}. Upgrade Lathe.",
                 file.string(), version, kCheckpointVersion);
    }
    const auto checksum = manifest.at("checksum").get<std::string>();
    manifest.erase("checksum");
    if (checksum != manifest_checksum(manifest)) return {};
    ShardList list;
    for (const Json& p : manifest.at("parameters")) {
      list.parameters.push_back({p.at("name").get<std::string>(), p.at("rows").get<int64_t>(),
                                 p.at("cols").get<int64_t>(), p.at("stretch").get<int64_t>()});
    }
    manifest.at("shards").get_to(list.checksums);
    return covers_parameters(list) ? std::optional(std::move(list)) : std::nullopt;
  } catch (const Json::exception&) {
    return {};
  }
}

}  // namespace lathe
