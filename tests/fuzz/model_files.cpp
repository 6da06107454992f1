#include <xxhash.h>

#include <numeric>

#include "checkpoints/program/program_file.h"
#include "checkpoints/program/serialized_graph.h"
#include "core/error.h"
#include "core/json.h"
#include "core/little_endian.h"
#include "formats/megatron/corpus_file.h"
#include "formats/safetensors.h"
#include "fuzz/target.h"
#include "train/checkpoint/manifest.h"
#include "train/checkpoint/shards.h"

namespace lathe::fuzz {
namespace {

template <class Number>
std::string bytes_of(std::initializer_list<Number> numbers) {
  return {reinterpret_cast<const char*>(numbers.begin()), numbers.size() * sizeof(Number)};
}

std::string safetensors_of(const std::string& header, const std::string& data) {
  return bytes_of<uint64_t>({header.size()}) + header + data;
}

Path fixture(const char* name) { return Path(LATHE_TESTS_FOLDER) / name; }

// Through a checked index, so that a view past the end of its file shows.
void read_all(const TensorFiles& files) {
  for (const auto& [name, tensor] : files.tensors) {
    const std::string_view file = tensor.file->bytes();
    require(file.substr(tensor.bytes.data() - file.data(), tensor.bytes.size()).size() == tensor.bytes.size(),
            "a tensor lies inside its file");
    if (!tensor.dtype) continue;
    const auto bytes =
        std::accumulate(tensor.shape.begin(), tensor.shape.end(), size_of(*tensor.dtype), std::multiplies());
    require(bytes == std::ssize(tensor.bytes), "a tensor's bytes fit its shape");
  }
}

constexpr const char* kHeader = R"({"__metadata__":{"format":"pt"},)"
                                R"("a":{"dtype":"F32","shape":[2,2],"data_offsets":[0,16]},)"
                                R"("b":{"dtype":"BF16","shape":[3],"data_offsets":[16,22]},)"
                                R"("c":{"dtype":"F4","shape":[4],"data_offsets":[22,24]},)"
                                R"("d":{"dtype":"I64","shape":[0,5],"data_offsets":[24,24]}})";

// A header and its data, or a whole file.
void run_safetensors(const Parts& parts) {
  read_all(read_safetensors(
      scratch_file("model.safetensors", parts[1].empty() ? parts[0] : safetensors_of(parts[0], parts[1]))));
}

std::vector<Parts> safetensors_seeds() {
  const std::string data(24, 'x');
  return {{kHeader, data}, {safetensors_of(kHeader, data)}};
}

void read_corpus(const Parts& parts) {
  scratch_file("corpus.bin", parts[1]);
  const CorpusFile corpus(scratch_file("corpus.idx", parts[0]));
  for (int64_t document = 0; document < corpus.documents(); ++document) {
    std::vector<int32_t> ids;
    const int64_t length = corpus.read_document(document, 100, ids);
    require(std::ssize(ids) == std::min<int64_t>(length, 100), "a document is as long as it is said to be");
  }
  corpus.check_index();
}

// A shard index, or a Megatron index and its ids.
void run_indexes(const Parts& parts) {
  if (!parts[0].starts_with('{')) return read_corpus(parts);
  scratch_file("1.safetensors", safetensors_of(kHeader, std::string(24, 'x')));
  scratch_file("2.safetensors",
               safetensors_of(R"({"e":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}})", "x"));
  const Path index = scratch_file("model.safetensors.index.json", parts[0]);
  for (const std::string& shard : read_shard_names(index)) {
    require((index.parent_path() / shard)
                .lexically_normal()
                .string()
                .starts_with(index.parent_path().string() + "/"),
            "a shard lies inside its folder");
  }
  read_all(read_model_weights(index.parent_path()));
}

std::vector<Parts> index_seeds() {
  std::vector<Parts> seeds{
      {R"({"metadata":{"total_size":25},"weight_map":{"a":"1.safetensors","e":"2.safetensors"}})"}};
  for (const IdType type : {IdType::u8, IdType::i16, IdType::i32, IdType::i64, IdType::u16}) {
    const int64_t width = id_bytes(type);
    seeds.push_back({std::string(kCorpusMagic) + bytes_of({kCorpusVersion}) + bytes_of({type}) +
                         bytes_of<int64_t>({3, 3}) + bytes_of<int32_t>({2, 0, 3}) +
                         bytes_of<int64_t>({0, 2 * width, 2 * width}) + bytes_of<int64_t>({0, 2, 3}),
                     std::string(5 * width, '\0')});
  }
  return seeds;
}

// A program's metadata, and its tokenizer.json. Its weights are made to fit, if they are small.
void run_programs(const Parts& parts) {
  Json header{{"__metadata__", {{"lathe_program", parts[0]}}}};
  std::string data;
  const auto add = [&](const std::string& name, const std::vector<int64_t>& shape, std::string_view bytes) {
    header[name] = {
        {"dtype", "F32"}, {"shape", shape}, {"data_offsets", {data.size(), data.size() + bytes.size()}}};
    data += bytes;
  };
  const Json program = parse_json(parts[0], "program");
  if (program.contains("instructions")) {
    for (const Parameter& parameter :
         read_serialized_graph(program["instructions"], 8, "program").graph.parameters) {
      for (const Piece& piece : parameter.pieces) {
        if (piece.rows < 300 && piece.cols < 300)
          add(piece.name, stored_shape(parameter, piece), std::string(4 * piece.rows * piece.cols, '\0'));
      }
    }
  }
  if (const int64_t words = ceil_div(std::ssize(parts[1]), 4); words > 0)
    add("files/tokenizer.json", {words}, (parts[1] + "   ").substr(0, 4 * words));
  read_program_file(scratch_file("model.lathe", safetensors_of(to_line(header), data))).parameter_count();
}

std::vector<Parts> program_seeds() {
  std::vector<Parts> seeds;
  for (const char* name : {"gpt.lathe", "lstm.lathe", "transformer.lathe"})
    seeds.push_back({read_safetensors(fixture("export/program_v1") / name).metadata["lathe_program"]});
  const std::string tokenizer = R"({"model":{"type":"BPE","vocab":{"a":0},"merges":[]}})";
  Json program = parse_json(seeds[1][0], "program");
  program["files"] = {{"tokenizer.json", tokenizer.size()}};
  seeds.push_back({to_line(program), tokenizer});
  return seeds;
}

// A manifest, and its last shard's header and data. The manifest gets its checksum here, or no change to it
// would get past that.
void run_checkpoints(const Parts& parts) {
  if (parse_manifest(parts[0], "checkpoint.json")) return;
  Json manifest = parse_json(parts[0], "checkpoint.json");
  if (!manifest.is_object()) return;
  const std::string text = to_line(manifest);
  manifest["checksum"] = fmt::format("{:016x}", XXH3_64bits(text.data(), text.size()));
  std::optional<Checkpoint> checkpoint = parse_manifest(to_line(manifest), "checkpoint.json");
  if (!checkpoint) return;
  require(parse_manifest(manifest_of(*checkpoint), "").has_value(), "what was read can be written and read");
  const int64_t shards = std::ssize(checkpoint->checksums);
  checkpoint->folder =
      scratch_file(shard_path("", shards - 1, shards), safetensors_of(parts[1], parts[2])).parent_path();
  fault_in_shard(*checkpoint, shards - 1);
}

std::vector<Parts> checkpoint_seeds() {
  const Path folder = fixture("train/checkpoint_v1/checkpoints/step-00000003");
  Json manifest = read_json_object(folder / "checkpoint.json");
  manifest.erase("checksum");
  const std::string shard = read_file(shard_path(folder, 1, 2));
  const auto length = number_at<uint64_t>(shard.data());
  return {{to_line(manifest), shard.substr(8, length), shard.substr(8 + length)}};
}

}  // namespace

const Target kSafetensors{"safetensors", run_safetensors, safetensors_seeds};
const Target kIndexes{"indexes", run_indexes, index_seeds};
const Target kPrograms{"programs", run_programs, program_seeds};
const Target kCheckpoints{"checkpoints", run_checkpoints, checkpoint_seeds};

}  // namespace lathe::fuzz
