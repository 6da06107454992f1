#include <algorithm>
#include <cmath>

#include "checkpoints/gguf/gguf_export.h"
#include "core/error.h"
#include "core/progress.h"
#include "quant/blocks.h"

namespace lathe {
namespace {

// By how a module's name ends.
constexpr std::pair<std::string_view, std::string_view> kModuleNames[] = {
    {"embed_tokens", "token_embd"},
    {"model.norm", "output_norm"},
    {"lm_head", "output"},
    {"input_layernorm", "attn_norm"},
    {"q_proj", "attn_q"},
    {"k_proj", "attn_k"},
    {"v_proj", "attn_v"},
    {"q_norm", "attn_q_norm"},
    {"k_norm", "attn_k_norm"},
    {"o_proj", "attn_output"},
    {"post_attention_layernorm", "ffn_norm"},
    {"gate_proj", "ffn_gate"},
    {"up_proj", "ffn_up"},
    {"down_proj", "ffn_down"},
    {"wte", "token_embd"},
    {"wpe", "position_embd"},
    {"ln_f", "output_norm"},
    {"ln_1", "attn_norm"},
    {"c_attn", "attn_qkv"},
    {"attn.c_proj", "attn_output"},
    {"ln_2", "ffn_norm"},
    {"c_fc", "ffn_up"},
    {"mlp.c_proj", "ffn_down"}};

// model.layers.3.mlp.up_proj.weight becomes blk.3.ffn_up.weight
std::string gguf_name(const std::string& name, const Model& model) {
  const std::string module = name.substr(0, name.rfind('.'));
  const size_t dot = module.find_first_of("0123456789") - 1;
  const bool in_block = dot < module.size() && module[dot] == '.';
  const std::string block = in_block ? "blk" + module.substr(dot, module.find('.', dot + 1) + 1 - dot) : "";
  for (const auto& [ending, theirs] : kModuleNames) {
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

class NetworkWriter {
 public:
  NetworkWriter(GgufFile& file, const Model& model)
      : file_(file), model_(model), graph_(model.graph()), config_(*model.config, model.name) {
    const std::string type = config_.text("model_type");
    family_ = type == "mistral" ? "llama" : type;
    if (family_ != "llama" && family_ != "qwen2" && family_ != "qwen3" && family_ != "gpt2")
      refuse("model_type", "has only llama, mistral, qwen2, qwen3 and gpt2 in common with Lathe");
    heads_ = first<AttentionOp>().heads;
    width_ = graph_.parameters[model.architecture.embedding].cols;
  }

  void add_shape() {
    check_parts();
    const Node& activation = first_node<ActivationOp>();
    file_.add_text("general.architecture", family_);
    file_.add_count(key("vocab_size"), model_.architecture.vocabulary());
    file_.add_count(key("context_length"), context_length());
    file_.add_count(key("embedding_length"), width_);
    file_.add_count(key("feed_forward_length"), graph_[activation.get<ActivationOp>().y].cols);
    file_.add_count(key("block_count"), std::ssize(attentions()));
    file_.add_count(key("attention.head_count"), heads_.query);
    file_.add_count(key("attention.head_count_kv"), heads_.key_value);
    file_.add_count(key("attention.key_length"), heads_.width);
    file_.add_count(key("attention.value_length"), heads_.width);
    file_.add_real(
        key(family_ == "gpt2" ? "attention.layer_norm_epsilon" : "attention.layer_norm_rms_epsilon"),
        first<NormOp>().epsilon);
    if (family_ != "gpt2") add_rope();
  }

  void add_tensors(std::optional<DType> dtype, ParameterReader read, Backend& host) {
    const auto last = std::make_shared<LastParameter>(std::move(read));
    const auto buffer = std::make_shared<std::vector<float>>();  // of the rounded tensor
    for (int32_t index = 0; index < std::ssize(graph_.parameters); ++index) {
      const Parameter& parameter = graph_.parameters[index];
      const bool is_vector = parameter.role == Parameter::Role::vector;
      for (const Piece& piece : parameter.pieces) {
        const std::string name = gguf_name(piece.name, model_);
        const DType type = is_vector || name.starts_with("position_embd")
                               ? DType::f32
                               : parameter.quantized.value_or(dtype.value_or(parameter.stored));
        const bool rotated = name.find(".attn_q.") != name.npos || name.find(".attn_k.") != name.npos;
        const int64_t head_rows = family_ == "llama" && rotated ? heads_.width : 0;
        const auto values = [=, &parameter, &piece, &host]() -> const void* {
          // A piece is whole rows of a matrix, or a stretch of a vector.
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
  std::string key(const char* name) const { return family_ + "." + name; }

  [[noreturn]] void refuse(const char* setting, const char* reason) const {
    config_.refuse(setting, fmt::format("llama.cpp {}. Use --format hf.", reason));
  }

  template <class Kind>
  const Node& first_node() const {
    for (const Node& node : graph_.nodes) {
      if (node.is<Kind>()) return node;
    }
    refuse("model_type", "expects other layers in such a model");
  }

  template <class Kind>
  const Kind& first() const {
    return std::get<Kind>(first_node<Kind>().op);
  }

  std::vector<AttentionOp> attentions() const {
    std::vector<AttentionOp> ops;
    for (const Node& node : graph_.nodes) {
      if (const auto* op = std::get_if<AttentionOp>(&node.op)) ops.push_back(*op);
    }
    return ops;
  }

  void check_parts() const {
    const Activation activation = first<ActivationOp>().function;
    if (family_ == "gpt2") {
      if (activation != Activation::gelu_tanh) refuse("activation_function", "runs GPT-2 with gelu_new only");
      if (!config_.flag("scale_attn_weights", true)) refuse("scale_attn_weights", "always scales attention");
      if (config_.flag("scale_attn_by_inverse_layer_idx", false))
        refuse("scale_attn_by_inverse_layer_idx", "scales attention alike in every layer");
    } else if (activation != Activation::silu) {
      refuse("hidden_act", "runs this family with silu only");
    }
    if (family_ == "qwen2" && heads_.query_width() != width_)
      refuse("head_dim", "needs Qwen2's heads to fill the hidden size");
    if (family_ == "qwen3" && config_.flag("attention_bias", false))
      refuse("attention_bias", "runs Qwen3 without biases");
  }

  // llama.cpp has no sliding window for these families. None is needed in a context that fits in it.
  int64_t context_length() const {
    int64_t length = model_.architecture.context_length;
    for (const AttentionOp& op : attentions()) length = op.window > 0 ? std::min(length, op.window) : length;
    if (length < model_.architecture.context_length) {
      warn(fmt::format(
          "llama.cpp ignores sliding_window, so the file gives the context length as {0}. Past {0} "
          "tokens its results would differ.",
          length));
    }
    return length;
  }

  void add_rope() {
    const char* section = config_.is_set("rope_scaling") ? "rope_scaling" : "rope_parameters";
    const Config rope = config_.section(section);
    const auto& op = first<RopeTableOp>();
    const double theta = rope.number("rope_theta", config_.number("rope_theta", 10000));
    const std::string type = rope.text("rope_type", rope.text("type", "default"));
    file_.add_count(key("rope.dimension_count"), heads_.width);
    file_.add_real(key("rope.freq_base"), theta);
    if (type == "default") return;

    // llama.cpp's YaRN has the usual settings only, and a gain of its own.
    const bool usual_yarn = type == "yarn" && rope.has("factor") && rope.number("factor") >= 1 &&
                            rope.flag("truncate", true) && rope.number("beta_fast", 32) == 32 &&
                            rope.number("beta_slow", 1) == 1;
    double attention_factor = op.scale;
    if (type == "linear" || usual_yarn) {
      file_.add_text(key("rope.scaling.type"), type);
      file_.add_real(key("rope.scaling.factor"), rope.number("factor"));
    } else {
      if (family_ != "llama") refuse(section, "scales this family's positions only by linear and usual yarn");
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
  std::string family_;
  Heads heads_;
  int64_t width_ = 0;
};

}  // namespace

void add_network(GgufFile& file, const Model& model, std::optional<DType> dtype, ParameterReader read,
                 Backend& host) {
  NetworkWriter writer(file, model);
  writer.add_shape();
  writer.add_tensors(dtype, std::move(read), host);
}

}  // namespace lathe
