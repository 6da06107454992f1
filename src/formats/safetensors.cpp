#include "formats/safetensors.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <set>

#include "core/error.h"
#include "core/json.h"
#include "core/limits.h"
#include "core/progress.h"
#include "core/tensor.h"
#include "formats/repository_files.h"
#include "formats/torch/torch_file.h"

namespace lathe {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr int64_t kLengthBytes = 8;
constexpr uint64_t kLargestHeader = 100'000'000;  // the format's own limit
constexpr size_t kMaxTensors = 250'000;           // a dense model has a thousand or two
constexpr const char* kMetadataKey = "__metadata__";
constexpr const char* kGetItAgain = "Delete it and download or copy it again.";

struct StoredType {
  std::string_view name;
  int bits;
  std::optional<DType> dtype;
};

constexpr StoredType kStoredTypes[] = {{"F32", 32, DType::f32},
                                       {"BF16", 16, DType::bf16},
                                       {"F16", 16, DType::f16},
                                       {"I32", 32, DType::i32},
                                       {"F64", 64},
                                       {"I64", 64},
                                       {"U64", 64},
                                       {"C64", 64},
                                       {"U32", 32},
                                       {"I16", 16},
                                       {"U16", 16},
                                       {"I8", 8},
                                       {"U8", 8},
                                       {"BOOL", 8},
                                       {"F8_E4M3", 8},
                                       {"F8_E5M2", 8},
                                       {"F8_E8M0", 8},
                                       {"F8_E4M3FNUZ", 8},
                                       {"F8_E5M2FNUZ", 8},
                                       {"F6_E2M3", 6},
                                       {"F6_E3M2", 6},
                                       {"F4", 4}};

std::string_view stored_name(DType dtype) {
  for (const StoredType& type : kStoredTypes) {
    if (type.dtype == dtype) return type.name;
  }
  fail("safetensors has no type {}", name_of(dtype));
}

// Empty if a dimension is negative or the size overflows.
std::optional<int64_t> byte_count(const std::vector<int64_t>& shape, int64_t element_bits) {
  int64_t bits = element_bits;
  for (const int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(bits, extent, &bits)) return {};
  }
  return bits % 8 == 0 ? std::optional(bits / 8) : std::nullopt;
}

std::string_view header_of(const Path& path, std::string_view bytes) {
  refuse_lfs_pointer(path, bytes);
  if (bytes.size() <= kLengthBytes)
    fail_input("{}: is incomplete: it has only {} bytes. {}", path.string(), bytes.size(), kGetItAgain);
  uint64_t length = 0;
  std::memcpy(&length, bytes.data(), kLengthBytes);
  if (length > kLargestHeader || bytes[kLengthBytes] != '{') {
    const char* kind = bytes.starts_with("PK")     ? " but a PyTorch archive"
                       : bytes.starts_with("GGUF") ? " but a GGUF file"
                       : bytes.starts_with('<')    ? " but a web page"
                                                   : "";
    fail_input("{}: is not a safetensors file{}. Download the model's .safetensors file.", path.string(),
               kind);
  }
  if (length > bytes.size() - kLengthBytes)
    fail_input("{}: is incomplete: it ends inside its header. {}", path.string(), kGetItAgain);
  return bytes.substr(kLengthBytes, length);
}

void check_tensor_count(const Path& path, size_t count) {
  if (count > kMaxTensors)
    fail_input("{}: lists more than {} tensors. Check that it holds a model.", path.string(),
               format_count(kMaxTensors));
}

std::optional<std::vector<int64_t>> sizes_at(const Json& entry, const char* key) {
  if (!entry.contains(key) || !entry[key].is_array()) return {};
  std::vector<int64_t> sizes;
  for (const Json& size : entry[key]) {
    if (!size.is_number_unsigned() || size.get<int64_t>() < 0) return {};
    sizes.push_back(size.get<int64_t>());
  }
  return sizes;
}

// A tensor and where its header entry puts it in the data.
struct LocatedTensor {
  std::string name;
  StoredTensor tensor;
  int64_t begin = 0;
  int64_t end = 0;
};

LocatedTensor read_entry(const Path& path, const std::string& name, const Json& entry) {
  const auto shape = sizes_at(entry, "shape");
  const auto offsets = sizes_at(entry, "data_offsets");
  if (!shape || !offsets || offsets->size() != 2 || !entry.contains("dtype") || !entry["dtype"].is_string()) {
    fail_input("{}: is damaged: tensor {} lacks a valid dtype, shape or data_offsets. {}", path.string(),
               name, kGetItAgain);
  }
  const auto dtype_name = entry["dtype"].get<std::string>();
  const auto* type = std::find_if(std::begin(kStoredTypes), std::end(kStoredTypes),
                                  [&](const StoredType& known) { return known.name == dtype_name; });
  if (type == std::end(kStoredTypes)) {
    fail_input("{}: tensor {} has the unknown dtype {}. Save the model as F32, BF16 or F16.", path.string(),
               name, dtype_name);
  }
  const int64_t begin = offsets->front();
  const int64_t end = offsets->back();
  if (byte_count(*shape, type->bits) != end - begin) {
    fail_input("{}: is damaged: tensor {} takes {} bytes, which does not fit {} {}. {}", path.string(), name,
               end - begin, dtype_name, to_line(entry["shape"]), kGetItAgain);
  }
  return {name, {.dtype = type->dtype, .dtype_name = dtype_name, .shape = *shape, .path = path}, begin, end};
}

void check_tiling(const Path& path, std::vector<LocatedTensor>& placed, int64_t data_bytes) {
  std::sort(placed.begin(), placed.end(), [](const LocatedTensor& a, const LocatedTensor& b) {
    return std::tie(a.begin, a.end) < std::tie(b.begin, b.end);
  });
  int64_t end = 0;
  for (const LocatedTensor& next : placed) {
    if (next.begin != end) {
      fail_input("{}: is damaged: tensor {} starts at byte {} of the data, not {}. {}", path.string(),
                 next.name, next.begin, end, kGetItAgain);
    }
    end = next.end;
  }
  if (end == data_bytes) return;
  fail_input("{}: is {}: its header lists {} bytes of tensors, but it holds {}. {}", path.string(),
             end > data_bytes ? "incomplete" : "damaged", format_count(end), format_count(data_bytes),
             kGetItAgain);
}

// Tensor name to shard file.
std::map<std::string, std::string> read_weight_map(const Path& index) {
  refuse_lfs_pointer(index, read_small_file(index));
  const Json json = read_json_object(index);
  if (!json.contains("weight_map") || !json["weight_map"].is_object() || json["weight_map"].empty())
    fail_input("{}: has no weight_map that lists the shards. {}", index.string(), kGetItAgain);
  check_tensor_count(index, json["weight_map"].size());
  std::map<std::string, std::string> shard_of;
  for (const auto& [name, shard] : json["weight_map"].items()) {
    if (!shard.is_string() || !stays_inside(shard.get<std::string>())) {
      fail_input("{}: puts {} in {}, which is not a file inside the model's folder. Correct the index.",
                 index.string(), name, to_line(shard));
    }
    shard_of[name] = shard.get<std::string>();
  }
  return shard_of;
}

std::vector<std::string> distinct_shards(const std::map<std::string, std::string>& shard_of) {
  std::set<std::string> shards;
  for (const auto& entry : shard_of) shards.insert(entry.second);
  return {shards.begin(), shards.end()};
}

TensorFiles read_shards(const Path& index, TensorFiles (*read_shard)(const Path&)) {
  const auto shard_of = read_weight_map(index);
  TensorFiles all;
  for (const std::string& shard : distinct_shards(shard_of)) {
    const Path path = index.parent_path() / shard;
    if (!is_present(path)) {
      fail_input("{}: is missing, though {} lists it. Download or copy this shard.", path.string(),
                 index.filename().string());
    }
    TensorFiles part = read_shard(path);
    check_tensor_count(index, all.tensors.size() + part.tensors.size());
    all.metadata.merge(part.metadata);
    // Where two shards hold one name, the index decides.
    for (auto& [name, tensor] : part.tensors) {
      const auto listed = shard_of.find(name);
      if (listed == shard_of.end() || listed->second == shard) all.tensors[name] = std::move(tensor);
    }
  }
  for (const auto& [name, shard] : shard_of) {
    if (all.tensors.contains(name)) continue;
    fail_input(
        "{}: lacks the tensor {}, which {} puts there. Take the shards and the index from one revision.",
        (index.parent_path() / shard).string(), name, index.filename().string());
  }
  return all;
}

[[noreturn]] void explain_missing_weights(const Path& folder) {
  std::error_code error;
  std::set<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error))
    names.insert(entry.path().filename());
  const std::string place = folder.string();
  if (error) fail_input("{}: cannot open this folder: {}. Check the path.", place, error.message());
  if (names.contains("model.safetensors") || names.contains("model.safetensors.index.json")) {
    fail_input(
        "{}: model.safetensors or its index is a link to a file that is gone. Copy the folder with `cp -L`.",
        place);
  }
  if (names.contains("adapter_config.json"))
    fail_input("{}: holds an adapter, not a model. Pass it as --adapter, with its base as --model.", place);
  for (const std::string& name : names) {
    if (name.ends_with(".safetensors")) {
      fail_input(
          "{}: has {} but neither model.safetensors nor model.safetensors.index.json. Copy the index "
          "too, or rename a single file to model.safetensors.",
          place, name);
    }
  }
  for (const std::string& name : names) {
    if (name.starts_with("pytorch_model")) {
      fail_input(
          "{}: has {}, but no pytorch_model.bin or pytorch_model.bin.index.json that can be opened. Copy the "
          "index too, and the files behind any links.",
          place, name);
    }
  }
  fail_input(
      "{}: holds no weights: expected model.safetensors or model.safetensors.index.json. Name the folder "
      "that has them.",
      place);
}

}  // namespace

TensorFiles read_safetensors(const Path& path) {
  const auto file = std::make_shared<const MappedFile>(path);
  const std::string_view header_text = header_of(path, file->bytes());
  const std::string_view data = file->bytes().substr(kLengthBytes + header_text.size());
  Json header;
  try {
    header = parse_json(header_text, "header");
  } catch (const InputError& error) {
    fail_input("{}: is damaged ({}). {}", path.string(), error.what(), kGetItAgain);
  }
  check_tensor_count(path, header.size() - header.count(kMetadataKey));

  TensorFiles result;
  std::vector<LocatedTensor> placed;
  for (const auto& [name, entry] : header.items()) {
    if (name != kMetadataKey) {
      placed.push_back(read_entry(path, name, entry));
    } else if (entry.is_object()) {
      for (const auto& [key, value] : entry.items())
        result.metadata[key] = value.is_string() ? value.get<std::string>() : to_line(value);
    }
  }
  check_tiling(path, placed, static_cast<int64_t>(data.size()));
  for (LocatedTensor& entry : placed) {
    entry.tensor.bytes = data.substr(entry.begin, entry.end - entry.begin);
    entry.tensor.file = file;
    result.tensors.emplace(std::move(entry.name), std::move(entry.tensor));
  }
  return result;
}

TensorFiles read_model_weights(const Path& folder) {
  if (const Path single = folder / "model.safetensors"; is_present(single)) return read_safetensors(single);
  if (const Path index = folder / "model.safetensors.index.json"; is_present(index))
    return read_shards(index, read_safetensors);
  if (const Path single = folder / "pytorch_model.bin"; is_present(single)) return read_torch_file(single);
  if (const Path index = folder / "pytorch_model.bin.index.json"; is_present(index))
    return read_shards(index, read_torch_file);
  explain_missing_weights(folder);
}

std::vector<std::string> read_shard_names(const Path& index) {
  return distinct_shards(read_weight_map(index));
}

void write_safetensors(const Path& path, const std::vector<TensorToWrite>& tensors,
                       const std::map<std::string, std::string>& metadata) {
  // Widest type first, so that every tensor is aligned for readers that map the file.
  std::vector<std::pair<const TensorToWrite*, int64_t>> sized;
  for (const TensorToWrite& tensor : tensors) {
    const auto bytes = byte_count(tensor.shape, 8 * size_of(tensor.dtype));
    if (!bytes)
      fail("{}: tensor {} has the impossible shape {}", path.string(), tensor.name, to_line(tensor.shape));
    sized.emplace_back(&tensor, *bytes);
  }
  std::stable_sort(sized.begin(), sized.end(), [](const auto& a, const auto& b) {
    return size_of(a.first->dtype) > size_of(b.first->dtype);
  });

  Json header = Json::object();
  header[kMetadataKey] = metadata;
  header[kMetadataKey]["format"] = "pt";
  int64_t end = 0;
  int64_t largest = 0;
  for (const auto& [tensor, bytes] : sized) {
    if (header.contains(tensor->name)) fail("{}: the tensor name {} is taken", path.string(), tensor->name);
    header[tensor->name] = {{"dtype", stored_name(tensor->dtype)},
                            {"shape", tensor->shape},
                            {"data_offsets", {end, end + bytes}}};
    end += bytes;
    largest = std::max(largest, bytes);
  }
  std::string text = to_line(header);
  text.resize(round_up(static_cast<int64_t>(text.size()), kLengthBytes), ' ');
  const uint64_t length = text.size();

  AtomicFile file(path);
  file.write({reinterpret_cast<const char*>(&length), kLengthBytes});
  file.write(text);
  const auto buffer = std::make_unique_for_overwrite<char[]>(largest);
  for (const auto& [tensor, bytes] : sized) {
    if (bytes == 0) continue;
    tensor->fill(buffer.get());
    file.write({buffer.get(), static_cast<size_t>(bytes)});
  }
  file.commit();
}

}  // namespace lathe
