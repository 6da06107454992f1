#include "checkpoints/training_checkpoint.h"

#include <cstring>

#include "core/error.h"
#include "core/json.h"
#include "core/limits.h"
#include "formats/checkpoint_shards.h"

namespace lathe {
namespace {

namespace fs = std::filesystem;

// The run's folder, which must hold the `file` that the checkpoint lacks.
Path run_folder_with(const Path& checkpoint, const char* file) {
  Path out = fs::canonical(checkpoint).parent_path().parent_path();
  if (!fs::exists(out / file)) {
    fail_input(
        "{}: is a checkpoint without {}, and its run has none in {}. An adapter's checkpoint goes with "
        "--adapter, and a whole model's with --model. If this one is from an older Lathe, resume it first.",
        checkpoint.string(), file, out.string());
  }
  return out;
}

class ShardedWeights {
 public:
  explicit ShardedWeights(const Path& folder) : folder_(folder) {
    const Path file = folder / kCheckpointManifest;
    const std::optional<ShardList> list = open_manifest(read_small_file(file), file, manifest_);
    if (!list) fail_input("{}: is damaged. Use another checkpoint.", file.string());
    parameters_ = list->parameters;
    for (int64_t shard = 0; shard < std::ssize(list->checksums); ++shard) {
      if (const std::string fault = fault_in_shard(folder, *list, shard); !fault.empty())
        fail_input("{}: {}. Restore it, or use another checkpoint.", folder.string(), fault);
      files_.push_back(read_safetensors(shard_path(folder, shard, std::ssize(list->checksums))));
    }
  }

  const std::vector<SavedParameter>& parameters() const { return parameters_; }

  std::string setting(const char* name) const {
    return manifest_.value("settings", Json::object()).value(name, "");
  }

  StoredTensor tensor_of(const SavedParameter& saved, const Piece& piece, std::vector<int64_t> shape) const {
    const auto shards = std::make_shared<std::vector<StoredTensor>>();
    for (int64_t shard = 0; shard < std::ssize(files_) && saved.count_in(shard) > 0; ++shard)
      shards->push_back(files_[shard].tensors.at(saved.tensor_name(0)));
    const int64_t width = piece.rows * piece.cols / shape.front();
    // Each of a stack of experts is transposed by itself.
    const int64_t line = piece.transposed ? piece.rows / std::max<int64_t>(piece.experts, 1) : piece.cols,
                  matrix = line * piece.cols;
    const auto make_rows = [=](int64_t first, int64_t count, char* to) {
      for (int64_t i = first * width, end = (first + count) * width; i < end;) {
        const int64_t row = piece.transposed ? i / matrix * line + i % line : i / line,
                      col = piece.transposed ? i % matrix / line : i % line;
        const int64_t from = (piece.row + row) * saved.cols + piece.col + col,
                      offset = from % saved.shard_size;
        const int64_t run = piece.transposed ? 1 : std::min({end - i, line - col, saved.shard_size - offset});
        std::memcpy(to, (*shards)[from / saved.shard_size].bytes.data() + 4 * offset, 4 * run);
        to += 4 * run;
        i += run;
      }
    };
    const auto release = [shards] {
      for (const StoredTensor& shard : *shards) shard.release();
    };
    return {.dtype = DType::f32,
            .dtype_name = "F32",
            .shape = std::move(shape),
            .path = folder_,
            .recipe = std::make_shared<const TensorRecipe>(TensorRecipe{4 * width, make_rows, release})};
  }

 private:
  Path folder_;
  Json manifest_;
  std::vector<SavedParameter> parameters_;
  std::vector<TensorFiles> files_;
};

[[noreturn]] void refuse_other_run(const Path& checkpoint) {
  fail_input("{}: does not match the config that describes it, which may be another run's. Resume it first.",
             checkpoint.string());
}

// "layers.0.self_attn.q_proj.lora_A.weight" without its projection: what the pieces of one parameter share.
std::string without_projection(std::string name) {
  const size_t end = name.rfind("_proj.");
  if (end == std::string::npos) return name;
  const size_t start = name.rfind('.', end) + 1;
  return name.erase(start, end - start);
}

}  // namespace

bool is_training_checkpoint(const Path& folder) {
  std::error_code ignored;
  const std::string shard = "shard-00000-of-";
  if (!fs::exists(folder / kCheckpointManifest, ignored)) return false;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    if (entry.path().filename().string().starts_with(shard)) return true;
  }
  return false;
}

Path folder_of_configs(const Path& folder) {
  if (!is_training_checkpoint(folder) || fs::exists(folder / kAdapterConfigFile)) return folder;
  if (fs::exists(folder / kCheckpointModelFiles)) return folder / kCheckpointModelFiles;
  return run_folder_with(folder, "config.json");
}

NamedTensors read_checkpoint_weights(const Path& checkpoint, std::span<const Parameter> parameters) {
  const ShardedWeights weights(checkpoint);
  if (weights.parameters().size() != parameters.size()) refuse_other_run(checkpoint);
  NamedTensors tensors;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const SavedParameter& saved = weights.parameters()[i];
    const Parameter& parameter = parameters[i];
    if (saved.name != parameter.name() || saved.rows != parameter.rows || saved.cols != parameter.cols)
      refuse_other_run(checkpoint);
    for (const Piece& piece : parameter.pieces)
      tensors[piece.name] = weights.tensor_of(saved, piece, stored_shape(parameter, piece));
  }
  return tensors;
}

// A fused parameter is named after its first piece. The others follow in the order of their names (k before
// v): below it in LoRA's A, and beside it otherwise.
AdapterFiles read_sharded_adapter(const Path& checkpoint, AdapterFiles (*read)(const std::string& folder)) {
  const ShardedWeights weights(checkpoint);
  AdapterFiles adapter = read(run_folder_with(checkpoint, kAdapterConfigFile).string());
  const std::string alpha = weights.setting("--lora-alpha"),
                    base = weights.setting("[the model that it started from]");
  const auto& metadata = adapter.weights.metadata;
  if (std::strtod(alpha.c_str(), nullptr) != adapter.json->value("lora_alpha", 0.0) ||
      std::none_of(metadata.begin(), metadata.end(), [&](const auto& entry) { return entry.second == base; }))
    refuse_other_run(checkpoint);

  NamedTensors left = std::exchange(adapter.weights.tensors, {}), firsts;
  for (const SavedParameter& saved : weights.parameters()) firsts.insert(left.extract(saved.name));
  for (const SavedParameter& saved : weights.parameters()) {
    const bool stacks = saved.name.ends_with(".lora_A.weight");
    Piece piece{.transposed = saved.name.ends_with(".lora_B.weight")};
    for (auto next = firsts.extract(saved.name);;) {
      if (!next || next.mapped().size() == 0) refuse_other_run(checkpoint);
      const std::vector<int64_t>& shape = next.mapped().shape;
      piece.rows = shape.size() == 2 ? shape[piece.transposed] : 1;
      piece.cols = next.mapped().size() / piece.rows;
      const int64_t bottom = piece.row + piece.rows, right = piece.col + piece.cols;
      if (bottom > saved.rows || right > saved.cols) refuse_other_run(checkpoint);
      adapter.weights.tensors[next.key()] = weights.tensor_of(saved, piece, shape);
      if (bottom == saved.rows && right == saved.cols) break;
      (stacks ? piece.row : piece.col) = stacks ? bottom : right;
      const auto sibling = std::find_if(left.begin(), left.end(), [&](const auto& entry) {
        return without_projection(entry.first) == without_projection(saved.name);
      });
      next = sibling == left.end() ? NamedTensors::node_type() : left.extract(sibling);
    }
  }
  if (!left.empty()) refuse_other_run(checkpoint);
  return adapter;
}

}  // namespace lathe
