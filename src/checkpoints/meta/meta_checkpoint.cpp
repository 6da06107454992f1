// Meta's layout: params.json, and shards that each have every name and a slice of every matrix.
#include <fmt/ranges.h>

#include "checkpoints/meta/llama_checkpoint.h"
#include "checkpoints/meta/llama_names.h"
#include "core/error.h"
#include "core/json.h"
#include "formats/repository_files.h"
#include "formats/tensor_views.h"
#include "formats/torch/torch_file.h"

namespace lathe {
namespace {

// "use_scaled_rope" comes without numbers. These are the ones in Meta's own config.json of each model.
Json scaled_rope(const Config& params) {
  const std::pair shape(params.count("dim"), params.count("n_layers"));
  const bool is_small_3_2 = shape == decltype(shape){2048, 16} || shape == decltype(shape){3072, 28};
  return {{"rope_type", "llama3"},
          {"factor", params.number("rope_scaling_factor", is_small_3_2 ? 32 : 8)},
          {"low_freq_factor", 1.0},
          {"high_freq_factor", params.number("rope_high_freq_factor", 4)},
          {"original_max_position_embeddings", 8192}};
}

Json settings_of(const Config& params) {
  params.refuse_if_set({"moe", "moe_args", "quantization_args", "lora_args", "use_qk_norm",
                        "nope_layer_interval", "attention_chunk_size", "sliding_window"});
  const double theta = params.number("rope_theta", 10000);
  const bool is_scaled = params.flag("use_scaled_rope", false);
  // Llama 3.1, Llama 3 and Code Llama. Nothing tells Llama 2, which has 4096, from the first.
  const int64_t context = is_scaled ? 131072 : theta == 5e5 ? 8192 : theta == 1e6 ? 16384 : 2048;
  Json settings{{"hidden_size", params.count("dim")},
                {"num_hidden_layers", params.layer_count("n_layers")},
                {"num_key_value_heads", params.count("n_kv_heads", params.count("n_heads"))},
                {"max_position_embeddings", params.count("max_seq_len", context)},
                {"rms_norm_eps", params.number("norm_eps", 1e-5)},
                {"rope_theta", theta}};
  if (is_scaled) settings["rope_scaling"] = scaled_rope(params);
  return settings;
}

// Each has its share of the query heads, which tells how many there are.
std::vector<NamedTensors> read_all_shards(const Path& file, const NamedTensors& given, int64_t width) {
  const int64_t rows = required_matrix(given, "layers.0.attention.wq.weight", file).row_count();
  if (rows >= width || width % rows != 0 || file.stem().stem() != "consolidated") return {given};
  std::vector<NamedTensors> shards;
  for (int64_t index = 0; index < width / rows; ++index) {
    const Path path = file.parent_path() / fmt::format("consolidated.{:02}.pth", index);
    if (!is_present(path)) {
      fail_input(
          "{}: is missing. By params.json and the size of {}, the model has {} shards. Download or copy them "
          "all.",
          path.string(), file.filename().string(), width / rows);
    }
    shards.push_back(state_dict_with(kMetaEmbedding, read_torch_file(path).tensors));
    required_matrix(shards.back(), kMetaEmbedding, path);
  }
  return shards;
}

StoredTensor whole_tensor(const std::vector<NamedTensors>& shards, const std::string& name, int64_t width) {
  const StoredTensor& first = shards.front().at(name);
  std::vector<StoredTensor> parts;
  for (const NamedTensors& shard : shards) {
    const auto part = shard.find(name);
    if (part == shard.end() || part->second.shape != first.shape ||
        part->second.dtype_name != first.dtype_name) {
      fail_input("{}: has no {} of {} {}, as the first shard does. Take all shards from one model.",
                 shard.begin()->second.path.string(), name, first.dtype_name, first.shape);
    }
    parts.push_back(part->second);
  }
  if (first.shape.size() != 2 || first.size() == 0) return first;  // every shard has the whole of a norm
  // The embedding is cut by columns up to Llama 2, and by rows since.
  const bool by_columns = name == kMetaEmbedding
                              ? first.shape[1] != width
                              : name.ends_with(".wo.weight") || name.ends_with(".w2.weight");
  return joined(parts, by_columns ? 1 : 0);
}

}  // namespace

ConvertedLlama convert_meta(const Path& file, const NamedTensors& tensors) {
  const Path params_file = file.parent_path() / "params.json";
  if (!is_present(params_file))
    fail_input("{}: is missing. Copy it from where {} came from.", params_file.string(),
               file.filename().string());
  const Json json = read_json_object(params_file);
  const Config params(json, params_file.string());
  const int64_t width = params.count("dim"), heads = params.count("n_heads");
  if (width % (2 * heads) != 0)
    params.refuse("n_heads", "it must divide \"dim\" into heads of an even width.");
  if (heads % params.count("n_kv_heads", heads) != 0)
    params.refuse("n_kv_heads", "it must divide \"n_heads\".");
  ConvertedLlama llama{{}, heads, width / heads, std::make_shared<Json>(settings_of(params))};

  const std::vector<NamedTensors> shards = read_all_shards(file, tensors, width);
  for (const auto& [name, tensor] : shards.front()) {
    if (name.ends_with("rope.freqs")) continue;
    const SplitName split(name);
    const std::vector<std::string> modules = converted_modules(split.module, LlamaLayout::meta);
    if (modules.empty()) {
      llama.tensors.emplace(name, tensor);  // to be reported as unused
    } else {
      add_converted(llama.tensors, modules, split.ending, whole_tensor(shards, name, width),
                    llama.head_width);
    }
  }
  return llama;
}

}  // namespace lathe
