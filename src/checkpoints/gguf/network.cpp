#include <algorithm>
#include <cmath>

#include "checkpoints/gguf/gguf_export.h"
#include "checkpoints/program/serialized_graph.h"
#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"
#include "models/registry.h"
#include "ops/parameters/derive.h"
#include "quant/blocks.h"

namespace lathe {
namespace {

// model.layers.3.mlp.up_proj.weight becomes blk.3.ffn_up.weight
std::string gguf_name(const std::string& name, const GgufFamily& family, const Model& model) {
  const std::string module = name.substr(0, name.rfind('.'));
  const size_t dot = module.find_first_of("0123456789") - 1;
  const bool in_block = dot < module.size() && module[dot] == '.';
  const std::string block = in_block ? "blk" + module.substr(dot, module.find('.', dot + 1) + 1 - dot) : "";
  for (const auto& [ending, theirs] : family.names) {
    if (module.ends_with(ending)) return fmt::format("{}{}{}", block, theirs, name.substr(module.size()));
  }
  fail_input("{}: llama.cpp has no place for the tensor {}. Use --format hf.", model.name, name);
}

// Lathe rotates rows j and j + half of a head together. llama.cpp's LLaMA rotates rows 2j and 2j + 1.
void interleave_halves(std::span<float> values, int64_t head_rows, int64_t cols) {
  std::vector<float> head(head_rows * cols);
  for (auto to = values.begin(); to != values.end();) {
    std::copy_n(to, head.size(), head.begin());
    for (int64_t row = 0; row < head_rows; ++row)
      to = std::copy_n(&head[(row / 2 + row % 2 * head_rows / 2) * cols], cols, to);
  }
}

// A program file holds a graph and no description, so the description comes from its config.
Architecture described(const Model& model, const Config& config) {
  if (model.architecture.family) return model.architecture;
  Architecture rebuilt = read_architecture(config);
  if (serialize_graph(rebuilt) != serialize_graph(model.architecture))
    refuse_for_gguf(config, "model_type", "expects other layers in such a model");
  return rebuilt;
}

// GGUF's keys give one shape for all layers.
bool have_one_shape(const LayerSpec& a, const LayerSpec& b) {
  return a.attention.heads == b.attention.heads && a.mlp.width == b.mlp.width &&
         a.norm.epsilon == b.norm.epsilon;
}

class NetworkWriter {
 public:
  NetworkWriter(GgufFile& file, const Model& model)
      : file_(file), model_(model), graph_(model.graph()), config_(*model.config, model.name) {
    const Architecture architecture = described(model, config_);
    family_ = architecture.family->gguf;
    if (family_.architecture.empty()) refuse_family_for_gguf(config_);
    if (architecture.is_wrapped) refuse_family_for_gguf(config_);
    spec_ = *architecture.description;
    heads_ = spec_.layers.front().attention.heads;
  }

  void add_shape() {
    if (family_.check) family_.check(config_, spec_);
    const LayerSpec& layer = spec_.layers.front();
    for (const LayerSpec& other : spec_.layers) {
      if (!have_one_shape(layer, other))
        refuse_for_gguf(config_, "model_type", "needs all layers to have one shape");
    }
    file_.add_text("general.architecture", std::string(family_.architecture));
    file_.add_count(key("vocab_size"), spec_.vocabulary);
    file_.add_count(key("context_length"), context_length());
    file_.add_count(key("embedding_length"), spec_.width);
    file_.add_count(key("feed_forward_length"), layer.mlp.width);
    file_.add_count(key("block_count"), std::ssize(spec_.layers));
    file_.add_count(key("attention.head_count"), heads_.query);
    file_.add_count(key("attention.head_count_kv"), heads_.key_value);
    file_.add_count(key("attention.key_length"), heads_.width);
    file_.add_count(key("attention.value_length"), heads_.width);
    file_.add_real(key(layer.norm.kind == NormKind::layer ? "attention.layer_norm_epsilon"
                                                          : "attention.layer_norm_rms_epsilon"),
                   layer.norm.epsilon);
    if (spec_.rope) add_rope(*spec_.rope);
  }

  void add_tensors(std::optional<DType> dtype, ParameterReader read, Backend& host) {
    const auto last = std::make_shared<LastParameter>(std::move(read));
    const auto buffer = std::make_shared<std::vector<float>>();  // of the rounded tensor
    for (int32_t index = 0; index < std::ssize(graph_.parameters); ++index) {
      const Parameter& parameter = graph_.parameters[index];
      const bool is_vector = parameter.role == Parameter::Role::vector;
      for (const Piece& piece : parameter.pieces) {
        const std::string name = gguf_name(piece.name, family_, model_);
        const DType type = is_vector || parameter.role == Parameter::Role::position_embedding
                               ? DType::f32
                               : parameter.quantized.value_or(dtype.value_or(parameter.stored));
        const bool rotated = name.find(".attn_q.") != name.npos || name.find(".attn_k.") != name.npos;
        const int64_t head_rows = family_.interleaves_rope && rotated ? heads_.width : 0;
        const auto values = [=, &parameter, &piece, &host]() -> const void* {
          // A piece is whole rows of a matrix, or a range of a vector.
          const std::span<float> own(&last->values(index)[piece.row * parameter.cols + piece.col],
                                     piece.rows * piece.cols);
          if (head_rows > 0) interleave_halves(own, head_rows, is_vector ? 1 : piece.cols);
          if (type == DType::f32) return own.data();
          buffer->resize(
              std::max<size_t>(buffer->size(), ceil_div(plain_bytes(piece.rows, piece.cols, type), 4)));
          host.run(DeriveOp{}, {Tensor::dense(own.data(), piece.rows, piece.cols),
                                Tensor::dense(buffer->data(), piece.rows, piece.cols, type)});
          return buffer->data();
        };
        file_.add_tensor(
            {name, type, is_vector ? std::vector{piece.cols} : std::vector{piece.rows, piece.cols}, values});
      }
    }
  }

 private:
  std::string key(const char* name) const { return fmt::format("{}.{}", family_.architecture, name); }

  // llama.cpp has no sliding window for these families. None is needed in a context that fits in it.
  int64_t context_length() const {
    int64_t length = model_.architecture.context_length;
    for (const LayerSpec& layer : spec_.layers) {
      if (layer.attention.window > 0) length = std::min(length, layer.attention.window);
    }
    if (length < model_.architecture.context_length) {
      warn(fmt::format(
          "llama.cpp ignores sliding_window, so the file gives the context length as {0}. Past {0} "
          "tokens its results would differ.",
          length));
    }
    return length;
  }

  void add_rope(const RopeTableOp& op) {
    const char* section = config_.is_set("rope_scaling") ? "rope_scaling" : "rope_parameters";
    const Config rope = config_.section(section);
    const double theta = rope.number("rope_theta", config_.number("rope_theta", 10000));
    const std::string type = rope.text("rope_type", rope.text("type", "default"));
    file_.add_count(key("rope.dimension_count"), heads_.width);
    file_.add_real(key("rope.freq_base"), theta);
    if (type == "default") return;

    // llama.cpp's YaRN has the usual settings only, and an attention factor of its own.
    const bool usual_yarn = type == "yarn" && rope.has("factor") && rope.number("factor") >= 1 &&
                            rope.flag("truncate", true) && rope.number("beta_fast", 32) == 32 &&
                            rope.number("beta_slow", 1) == 1;
    double attention_factor = op.scale;
    if (type == "linear" || usual_yarn) {
      file_.add_text(key("rope.scaling.type"), type);
      file_.add_real(key("rope.scaling.factor"), rope.number("factor"));
    } else {
      if (!family_.reads_rope_freqs)
        refuse_for_gguf(config_, section, "scales this family's positions only by linear and usual yarn");
      add_rope_divisors(op, theta);
    }
    if (usual_yarn) {
      const char* length = "original_max_position_embeddings";
      file_.add_count(key("rope.scaling.original_context_length"),
                      config_.count(length, rope.count(length, model_.architecture.context_length)));
      attention_factor /= 1 + 0.1 * std::log(rope.number("factor"));
    }
    if (std::abs(attention_factor - 1) > 1e-6)
      file_.add_real(key("rope.scaling.attn_factor"), attention_factor);
  }

  // By how much each frequency is slowed, which expresses any scaling.
  void add_rope_divisors(const RopeTableOp& op, double theta) {
    std::vector<float> divisors;
    for (const double frequency : op.frequencies) {
      const double share = static_cast<double>(divisors.size()) / static_cast<double>(op.frequencies.size());
      divisors.push_back(static_cast<float>(std::pow(theta, -share) / frequency));
    }
    file_.add_tensor(
        {"rope_freqs.weight", DType::f32, {std::ssize(divisors)}, [divisors] { return divisors.data(); }});
  }

  GgufFile& file_;
  const Model& model_;
  const Graph& graph_;
  const Config config_;
  GgufFamily family_;
  DecoderSpec spec_;
  Heads heads_;
};

}  // namespace

void add_network(GgufFile& file, const Model& model, std::optional<DType> dtype, ParameterReader read,
                 Backend& host) {
  NetworkWriter writer(file, model);
  writer.add_shape();
  writer.add_tensors(dtype, std::move(read), host);
}

}  // namespace lathe
