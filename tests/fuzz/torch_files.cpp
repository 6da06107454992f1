#include <fmt/format.h>

#include "core/little_endian.h"
#include "formats/torch/torch_file.h"
#include "fuzz/target.h"

namespace lathe::fuzz {
namespace {

using namespace std::string_literals;

std::string zeros(size_t count) { return std::string(count, '\0'); }

// Of one pickle and one storage. If `wide`, the sizes are in ZIP64's fields.
std::string zip_of(const std::string& pickle, const std::string& storage, bool wide) {
  std::string archive, directory;
  for (const auto& [name, bytes] : {std::pair("a/data.pkl"s, pickle), std::pair("a/data/0"s, storage)}) {
    const std::string size = bytes_of<uint32_t>(wide ? UINT32_MAX : bytes.size());
    const std::string size64 = bytes_of<uint64_t>(bytes.size());
    const std::string extra = wide ? "\1\0\20\0"s + size64 + size64 : "";
    const std::string sizes =
        size + size + bytes_of<uint16_t>(name.size()) + bytes_of<uint16_t>(extra.size());
    directory += "PK\1\2" + zeros(16) + sizes + zeros(10) + bytes_of<uint32_t>(archive.size()) + name + extra;
    archive += "PK\3\4" + zeros(14) + sizes + name + extra + bytes;
  }
  const uint64_t start = archive.size(), end = start + directory.size();
  archive += directory;
  if (wide) {
    archive += "PK\6\6" + zeros(28) + bytes_of<uint64_t>(2) + zeros(8) + bytes_of(start);
    archive += "PK\6\7" + zeros(4) + bytes_of(end) + zeros(4);
  }
  return archive + "PK\5\6" + zeros(6) + bytes_of<uint16_t>(2) + zeros(4) + bytes_of<uint32_t>(start) +
         zeros(2);
}

std::string stream_of(const std::string& pickle, const std::string& storage) {
  return "\x80\2\x8a\n\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.K\1.}." + pickle + "]U\1" + "0a." +
         bytes_of<uint64_t>(storage.size() / 4) + storage;
}

// A pickle and its storage, which are put in an archive here, or a whole file.
void run_pickle(const Parts& parts) {
  const Path path = scratch_file("a.pth", parts[1].empty() ? parts[0] : zip_of(parts[0], parts[1], false));
  for (const auto& [name, tensor] : read_torch_file(path).tensors) {
    std::string buffer;
    const std::string_view bytes = tensor.rows(0, tensor.row_count(), buffer);
    require(!tensor.dtype || std::ssize(bytes) == tensor.size() * size_of(*tensor.dtype),
            "a tensor's bytes fit its shape");
  }
}

std::vector<Parts> pickle_seeds() {
  const auto text = [](const std::string& word) { return "U"s + static_cast<char>(word.size()) + word; };
  // `view` is an offset, a shape and strides.
  const auto tensor = [&](int version, const std::string& view, const std::string& type = "") {
    return fmt::format("ctorch._utils\n_rebuild_tensor_v{}\n((", version) + text("storage") +
           "ctorch\nFloatStorage\n" + text("0") + text("cpu") + "K\14tQ" + view + "\x89}" + type + "tR";
  };
  const std::string dense = tensor(2, "K\0K\3K\4\x86K\4K\1\x86"s);
  const std::string transposed = tensor(2, "J\1\0\0\0(K\2M\2\0K\2tK\1K\4\x8a\10\2\0\0\0\0\0\0\0\x87"s);
  const std::string typed = tensor(3, "K\0K\5\x85K\2\x85"s, "ctorch\nbfloat16\n");
  const std::string storage(48, 'x');
  std::vector<Parts> seeds;
  for (const std::string& pickle : {
           "\x80\2" + text("collections") + text("OrderedDict") + "\x93)Rq\1(" + text("a") + dense + "\x94" +
               text("b") + "h\1u}b.",
           "}K\1](" + transposed + "NG12345678C\1a\x8f(K\1\x90" + "es.",
           "ctorch._utils\n_rebuild_parameter\n" + typed + "\x88N\x87R.",
       }) {
    seeds.insert(seeds.end(), {{pickle, storage},
                               {zip_of(pickle, storage, false)},
                               {zip_of(pickle, storage, true)},
                               {stream_of(pickle, storage)}});
  }
  return seeds;
}

}  // namespace

const Target kPickle{"pickle", run_pickle, pickle_seeds};

}  // namespace lathe::fuzz
