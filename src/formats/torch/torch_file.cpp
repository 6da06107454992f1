#include "formats/torch/torch_file.h"

#include <algorithm>

#include "core/error.h"
#include "core/little_endian.h"
#include "formats/repository_files.h"
#include "formats/tensor_views.h"
#include "formats/torch/pickle.h"
#include "formats/torch/zip_directory.h"

namespace lathe {
namespace {

using Kind = Pickled::Kind;
using Storages = std::map<std::string_view, std::string_view>;  // bytes by key

constexpr int kDeepestNesting = 32;
constexpr size_t kLongestName = 512, kMaxAxes = 16, kMaxTensors = 1 << 16;
// Strides of 0 let a tensor be larger than its storage, and so than its file.
constexpr int64_t kLargestExpanded = 1 << 16;

constexpr std::string_view kZipStart = "PK\3\4";
// The number that the first pickle of a stream holds. It lies within the first bytes in every protocol.
constexpr std::string_view kStreamMagic = "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
constexpr size_t kStartBytes = 32;

struct TorchType {
  std::string_view storage, dtype_global, name;
  int64_t bytes;
  std::optional<DType> dtype;
};

constexpr TorchType kTorchTypes[] = {{"torch.FloatStorage", "torch.float32", "F32", 4, DType::f32},
                                     {"torch.BFloat16Storage", "torch.bfloat16", "BF16", 2, DType::bf16},
                                     {"torch.HalfStorage", "torch.float16", "F16", 2, DType::f16},
                                     {"torch.IntStorage", "torch.int32", "I32", 4, DType::i32},
                                     {"torch.DoubleStorage", "torch.float64", "F64", 8},
                                     {"torch.LongStorage", "torch.int64", "I64", 8},
                                     {"torch.ShortStorage", "torch.int16", "I16", 2},
                                     {"torch.CharStorage", "torch.int8", "I8", 1},
                                     {"torch.ByteStorage", "torch.uint8", "U8", 1},
                                     {"torch.BoolStorage", "torch.bool", "BOOL", 1},
                                     {"torch.ComplexFloatStorage", "torch.complex64", "C64", 8},
                                     {"torch.storage.UntypedStorage", "torch.uint8", "U8", 1},
                                     {"", "torch.uint16", "U16", 2},
                                     {"", "torch.uint32", "U32", 4},
                                     {"", "torch.uint64", "U64", 8},
                                     {"", "torch.float8_e4m3fn", "F8_E4M3", 1},
                                     {"", "torch.float8_e5m2", "F8_E5M2", 1}};

constexpr std::string_view kTensor = "torch._utils._rebuild_tensor_v2";
constexpr std::string_view kTypedTensor = "torch._utils._rebuild_tensor_v3";
constexpr std::string_view kParameter = "torch._utils._rebuild_parameter";
constexpr std::string_view kParameterWithState = "torch._utils._rebuild_parameter_with_state";

const std::set<std::string>& allowed_globals() {
  static const std::set<std::string> globals = [] {
    // Protocol 2 spells sets and bytes as calls.
    std::set<std::string> names{"collections.OrderedDict", "__builtin__.set", "builtins.set",
                                "_codecs.encode",          "torch.Size",      "torch.device"};
    for (const std::string_view name : {kTensor, kTypedTensor, kParameter, kParameterWithState})
      names.emplace(name);
    for (const TorchType& type : kTorchTypes)
      names.insert({std::string(type.storage), std::string(type.dtype_global)});
    return names;
  }();
  return globals;
}

[[noreturn]] void fail_damaged(std::string_view cause) {
  fail_input("is damaged: {}. Download or copy it again.", cause);
}

const TorchType& type_named(std::string_view global) {
  for (const TorchType& type : kTorchTypes) {
    if (global == type.storage || global == type.dtype_global) return type;
  }
  fail_damaged(fmt::format("it gives {} as a type of elements", global));
}

struct StorageId {
  const TorchType& type;
  std::string_view key;
};

// ("storage", type, key, device, elements), and in a stream a view that has been None since PyTorch 0.4.
StorageId storage_id(const Pickle& pickle, const Pickled& persistent) {
  const Pickled& id = pickle.item(persistent, 0, Kind::sequence);
  if (id.items.size() > 5) pickle.item(id, 5, Kind::other);
  const std::string_view key = pickle.item(id, 2, Kind::text).text;
  if (key.size() > kLongestName) fail_damaged("a storage has an overlong key");
  return {type_named(pickle.item(id, 1, Kind::global).text), key};
}

struct TorchContents {
  Pickle pickle;
  Storages storages;
};

// All entries are in one folder, of any name.
TorchContents open_archive(std::string_view bytes) {
  TorchContents contents;
  std::optional<std::string_view> pickled;
  for (const auto& [path, entry] : read_zip_directory(bytes)) {
    const std::string_view name = path.substr(path.find('/') + 1);
    if (name == "data.pkl") pickled = entry;
    if (name.starts_with("data/")) contents.storages[name.substr(5)] = entry;
    if (name == "byteorder" && entry != "little")
      fail_input("was saved on a big-endian machine. Load it in PyTorch on this one, and save it again.");
  }
  if (!pickled) fail_input("is a ZIP archive, but not one that torch.save() wrote. Unpack it.");
  contents.pickle = read_pickle(*pickled, allowed_globals());
  return contents;
}

// Five pickles: the magic number, a version, facts about the machine, the object and the keys of its
// storages. Then each storage: a count of elements, and the elements.
TorchContents open_stream(std::string_view rest) {
  const auto next_pickle = [&] {
    Pickle pickle = read_pickle(rest, allowed_globals());
    rest.remove_prefix(pickle.size);
    return pickle;
  };
  for (int skipped = 0; skipped < 3; ++skipped) next_pickle();
  TorchContents contents{next_pickle()};
  std::map<std::string_view, uint64_t> element_bytes;
  for (const Pickled& object : contents.pickle.objects) {
    if (object.kind != Kind::persistent) continue;
    const StorageId id = storage_id(contents.pickle, object);
    element_bytes[id.key] = id.type.bytes;
  }
  const Pickle keys = next_pickle();
  const Pickled& list = keys.objects[keys.root];
  for (size_t index = 0; index < list.items.size(); ++index) {
    const auto storage = element_bytes.find(keys.item(list, index, Kind::text).text);
    if (storage == element_bytes.end()) fail_damaged("it lists a storage that nothing uses");
    if (rest.size() < 8 || number_at<uint64_t>(rest.data()) > (rest.size() - 8) / storage->second)
      fail_input("is incomplete: it ends inside its tensors. Download or copy it again.");
    const uint64_t size = number_at<uint64_t>(rest.data()) * storage->second;
    contents.storages[storage->first] = rest.substr(8, size);
    rest.remove_prefix(8 + size);
  }
  return contents;
}

bool starts_as_stream(std::string_view bytes) {
  return bytes.starts_with('\x80') && bytes.substr(0, kStartBytes).find(kStreamMagic) != bytes.npos;
}

class TensorFinder {
 public:
  TensorFinder(const TorchContents& contents, std::shared_ptr<const MappedFile> file, Path path)
      : pickle_(contents.pickle),
        storages_(contents.storages),
        file_(std::move(file)),
        path_(std::move(path)) {}

  TensorFiles find() {
    visit(pickle_.objects[pickle_.root], "", 0);
    return std::move(found_);
  }

 private:
  void visit(const Pickled& object, const std::string& name, int depth) {
    // Containers can share items, so a small pickle could take exponential time to walk.
    if (depth > kDeepestNesting || ++visits_ > kMaxPickleOperations || name.size() > kLongestName ||
        found_.tensors.size() > kMaxTensors) {
      fail_input(
          "passes a limit: containers {} deep, {} objects, {} tensors, or names of {} bytes. Save a flat "
          "dictionary of the model's tensors.",
          kDeepestNesting, kMaxPickleOperations, kMaxTensors, kLongestName);
    }
    if (object.kind == Kind::call) return visit_call(object, name, depth);
    const bool is_keyed = object.kind == Kind::dictionary;
    if (!is_keyed && object.kind != Kind::sequence) return;
    for (size_t at = is_keyed ? 1 : 0; at < object.items.size(); at += is_keyed ? 2 : 1) {
      const std::string key =
          is_keyed ? key_text(pickle_.objects[object.items[at - 1]], at / 2) : std::to_string(at);
      visit(pickle_.objects[object.items[at]], name.empty() ? key : fmt::format("{}.{}", name, key),
            depth + 1);
    }
  }

  static std::string key_text(const Pickled& key, size_t place) {
    if (key.kind == Kind::text) return std::string(key.text.substr(0, kLongestName + 1));
    return key.kind == Kind::integer ? std::to_string(key.number) : fmt::format("#{}", place);
  }

  void visit_call(const Pickled& call, const std::string& name, int depth) {
    const Pickled& arguments = pickle_.item(call, 0, Kind::sequence);
    if (call.text == kParameter || call.text == kParameterWithState)
      return visit(pickle_.item(arguments, 0, Kind::call), name, depth + 1);
    if (call.text != kTensor && call.text != kTypedTensor) return;
    if (!found_.tensors.emplace(name, tensor_of(arguments, call.text == kTypedTensor, name)).second)
      fail_input("holds two tensors named {}. Save a flat dictionary of the model's tensors.", name);
  }

  std::vector<int64_t> sizes_at(const Pickled& arguments, size_t index) const {
    const Pickled& tuple = pickle_.item(arguments, index, Kind::sequence);
    if (tuple.items.size() > kMaxAxes) fail_input("has a tensor of more than {} axes, the limit.", kMaxAxes);
    std::vector<int64_t> sizes(tuple.items.size());
    for (size_t axis = 0; axis < sizes.size(); ++axis)
      sizes[axis] = pickle_.item(tuple, axis, Kind::integer).number;
    return sizes;
  }

  // (storage, offset, shape, strides, requires_grad, hooks), the type if `is_typed`, and perhaps flags.
  StoredTensor tensor_of(const Pickled& arguments, bool is_typed, const std::string& name) const {
    const StorageId id = storage_id(pickle_, pickle_.item(arguments, 0, Kind::persistent));
    const TorchType& type = is_typed ? type_named(pickle_.item(arguments, 6, Kind::global).text) : id.type;
    const size_t flags = is_typed ? 7 : 6;
    if (arguments.items.size() > flags && !pickle_.objects[arguments.items[flags]].items.empty())
      fail_input("holds {} as a negated or conjugated view. Save a clone() of it.", name);
    const auto storage = storages_.find(id.key);
    if (storage == storages_.end()) fail_damaged(fmt::format("it lacks the data of tensor {}", name));

    const int64_t offset = pickle_.item(arguments, 1, Kind::integer).number;
    const int64_t stored = std::ssize(storage->second) / type.bytes;
    const std::vector<int64_t> shape = sizes_at(arguments, 2);
    std::vector<int64_t> strides = sizes_at(arguments, 3);
    bool fits = offset >= 0 && shape.size() == strides.size();
    int64_t size = 1, last = offset;  // both as if empty axes had one element
    for (size_t axis = 0; fits && axis < shape.size(); ++axis) {
      if (shape[axis] == 1) strides[axis] = 0;  // PyTorch allows any there
      const int64_t extent = std::max<int64_t>(shape[axis], 1);
      int64_t reach = 0;
      fits = shape[axis] >= 0 && strides[axis] >= 0 && !__builtin_mul_overflow(size, extent, &size) &&
             !__builtin_mul_overflow(extent - 1, strides[axis], &reach) &&
             !__builtin_add_overflow(last, reach, &last);
    }
    StoredTensor tensor{type.dtype, std::string(type.name), shape, {}, file_, path_};
    if (fits && tensor.size() == 0) return tensor;
    if (!fits || last >= stored) fail_damaged(fmt::format("tensor {} reaches outside its data", name));
    if (size > std::max(stored, kLargestExpanded))
      fail_input("holds {} as a view that is larger than its data. Save a contiguous() copy of it.", name);
    tensor.bytes = storage->second.substr(offset * type.bytes, (last - offset + 1) * type.bytes);
    return strided(tensor, strides, type.bytes);
  }

  const Pickle& pickle_;
  const Storages& storages_;
  std::shared_ptr<const MappedFile> file_;
  Path path_;
  int64_t visits_ = 0;
  TensorFiles found_;
};

}  // namespace

bool is_torch_file(const Path& path) {
  const std::string start = read_start(path, kStartBytes);
  return start.starts_with(kZipStart) || starts_as_stream(start);
}

TensorFiles read_torch_file(const Path& path) {
  const auto file = std::make_shared<const MappedFile>(path);
  const std::string_view bytes = file->bytes();
  refuse_lfs_pointer(path, bytes);
  try {
    if (!bytes.starts_with(kZipStart) && !starts_as_stream(bytes))
      fail_input("is not a file that torch.save() wrote. Download or copy it again.");
    const TorchContents contents = bytes.starts_with(kZipStart) ? open_archive(bytes) : open_stream(bytes);
    TensorFiles found = TensorFinder(contents, file, path).find();
    file->release(bytes);  // the pages around each entry's header
    return found;
  } catch (const InputError& error) {
    fail_input("{}: {}", path.string(), error.what());
  }
}

}  // namespace lathe
