#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "checkpoints/gguf/families/families.h"
#include "checkpoints/gguf/gguf_export.h"
#include "checkpoints/program/serialized_graph.h"
#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"
#include "models/registry.h"
#include "models/wrappers.h"
#include "ops/parameters/derive.h"
#include "quant/blocks.h"

namespace lathe {
namespace {

[[noreturn]] void refuse_model_type(const Config& config, std::string_view behaviour) {
  config.refuse("model_type", fmt::format("llama.cpp {}. Use --format hf.", behaviour));
}

const GgufFamily& gguf_family_of(const Config& config) {
  std::vector<std::string_view> names;
  for (const GgufFamily& family : kGgufFamilies) {
    if (family.model_type == config.text("model_type")) return family;
    names.push_back(family.model_type);
  }
  refuse_model_type(config, fmt::format("has only {} in common with Lathe", fmt::join(names, ", ")));
}

// A program file holds a graph and no description, so the description comes from its config.
DecoderSpec description_of(const Model& model, const Config& config) {
  if (model.architecture.family) return *model.architecture.description;
  const Architecture rebuilt = read_architecture(config);
  if (serialize_graph(rebuilt) != serialize_graph(model.architecture))
    refuse_model_type(config, "expects other layers in such a model");
  return *rebuilt.description;
}

// Where llama.cpp has no sliding window, none is needed in a context that fits in it.
int64_t exact_context_length(const GgufNetwork& network, int64_t stated) {
  int64_t length = stated;
  for (const LayerSpec& layer : network.spec.layers) {
    if (layer.attention.window > 0 && !network.has_windows) length = std::min(length, layer.attention.window);
  }
  if (length < stated) {
    warn(
        fmt::format("llama.cpp ignores sliding_window, so the file gives the context length as {0}. Past {0} "
                    "tokens its results would differ.",
                    length));
  }
  return length;
}

void add_sizes(const GgufNetwork& network, int64_t context_length) {
  const DecoderSpec& spec = network.spec;
  const auto add_by_layer = [&](const char* name, const std::vector<int32_t>& values) {
    const bool same = std::ranges::count(values, values.front()) == std::ssize(values);
    same ? network.add_count(name, values.front()) : network.file.add_list(network.key(name), values);
  };
  std::vector<int32_t> mlp_widths;
  mlp_widths.reserve(spec.layers.size());
  for (const LayerSpec& layer : spec.layers) mlp_widths.push_back(static_cast<int32_t>(layer.mlp.width));
  network.add_count("vocab_size", spec.vocabulary);
  network.add_count("context_length", exact_context_length(network, context_length));
  network.add_count("embedding_length", spec.width);
  add_by_layer("feed_forward_length", mlp_widths);
  network.add_count("block_count", std::ssize(spec.layers));
  network.add_count("attention.head_count", network.heads().query);
  add_by_layer("attention.head_count_kv", network.key_value_heads);
  network.add_count("attention.key_length", network.heads().width);
  network.add_count("attention.value_length", network.heads().width);
  network.add_real(spec.final_norm.kind == NormKind::layer ? "attention.layer_norm_epsilon"
                                                           : "attention.layer_norm_rms_epsilon",
                   spec.final_norm.epsilon);
}

// model.layers.3.mlp.up_proj.weight has the block "blk.3.", the rule of up_proj and the suffix ".weight".
struct TensorPlace {
  std::string block, suffix;
  TensorRule rule;
};

TensorPlace place_of_tensor(const std::string& name, const GgufNetwork& network, const Model& model) {
  const bool has_suffix = name.ends_with(".weight") || name.ends_with(".bias");
  const std::string module = has_suffix ? name.substr(0, name.rfind('.')) : name;
  const size_t dot = module.find_first_of("0123456789") - 1;
  const bool in_block = dot < module.size() && module[dot] == '.';
  const std::string block = in_block ? "blk" + module.substr(dot, module.find('.', dot + 1) + 1 - dot) : "";
  for (size_t start = 0;; ++start) {
    if (const auto rule = network.rules.find(module.substr(start)); rule != network.rules.end())
      return {block, name.substr(module.size()), rule->second};
    start = module.find('.', start);
    if (start == module.npos) break;
  }
  fail_input("{}: llama.cpp has no place for the tensor {}. Use --format hf.", model.name, name);
}

class TensorWriter {
 public:
  TensorWriter(GgufFile& file, std::optional<DType> dtype, ParameterReader read, Backend& host)
      : file_(file), dtype_(dtype), last_(std::make_shared<LastParameter>(std::move(read))), host_(host) {}

  void add(int32_t index, const Parameter& parameter, const Piece& piece, const TensorPlace& place) const {
    const TensorRule& rule = place.rule;
    std::vector<int64_t> shape = rule.shape;
    if (shape.empty()) {
      shape = {piece.rows, piece.cols};
      if (parameter.role == Parameter::Role::vector) shape.erase(shape.begin());
      shape.front() /= std::ssize(rule.names);
    }
    const int64_t size = std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
    const int64_t cols = shape.back(), rows = size / cols;
    const DType type = type_for(parameter, shape);
    for (int64_t part = 0; part < std::ssize(rule.names); ++part) {
      const auto values = [=, edits = rule.edits, last = last_, rounded = rounded_, &host = host_, &parameter,
                           &piece]() -> const void* {
        // A piece is whole rows of a matrix, or a range of a vector.
        const std::span<float> all(&last->values(index)[piece.row * parameter.cols + piece.col],
                                   piece.rows * piece.cols);
        if (part == 0) {
          for (const TensorEdit& edit : edits) edit(all);
        }
        float* own = &all[part * size];
        if (type == DType::f32) return own;
        rounded->resize(std::max<size_t>(rounded->size(), ceil_div(plain_bytes(rows, cols, type), 4)));
        host.run(DeriveOp{},
                 {Tensor::dense(own, rows, cols), Tensor::dense(rounded->data(), rows, cols, type)});
        return rounded->data();
      };
      file_.add_tensor({place.block + rule.names[part] + place.suffix, type, shape, values});
    }
  }

 private:
  DType type_for(const Parameter& parameter, const std::vector<int64_t>& shape) const {
    using enum Parameter::Role;
    const bool is_small = shape.size() == 1 || parameter.role == vector || parameter.role == router ||
                          parameter.role == position_embedding;
    return is_small ? DType::f32 : parameter.quantized.value_or(dtype_.value_or(parameter.stored));
  }

  GgufFile& file_;
  std::optional<DType> dtype_;
  std::shared_ptr<LastParameter> last_;
  std::shared_ptr<std::vector<float>> rounded_ = std::make_shared<std::vector<float>>();
  Backend& host_;
};

}  // namespace

void add_network(GgufFile& file, const Model& model, std::optional<DType> dtype, ParameterReader read,
                 Backend& host) {
  const Config config(*model.config, model.name), text = text_config(config);
  const GgufFamily& family = gguf_family_of(text);
  const DecoderSpec spec = description_of(model, config);
  file.add_text("general.architecture", std::string(family.architecture));
  GgufNetwork network(file, text, spec, family.architecture);
  family.describe(network);
  add_sizes(network, model.architecture.context_length);

  const TensorWriter writer(file, dtype, std::move(read), host);
  const Architecture& architecture = model.architecture;
  for (int32_t index = 0; index < std::ssize(model.graph().parameters); ++index) {
    const Parameter& parameter = model.graph().parameters[index];
    for (const Piece& piece : parameter.pieces)
      writer.add(index, parameter, piece, place_of_tensor(piece.name, network, model));
    if (network.needs_head && index == architecture.head && index == architecture.embedding)
      writer.add(index, parameter, parameter.pieces.front(),
                 place_of_tensor("lm_head.weight", network, model));
  }
}

}  // namespace lathe
