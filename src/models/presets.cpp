#include "models/presets.h"

#include "core/error.h"
#include "core/json.h"
#include "core/tensor.h"
#include "models/families/custom.h"
#include "models/families/llama.h"
#include "models/families/lstm.h"
#include "models/wrappers.h"

namespace lathe {
namespace {

const std::pair<const char*, Shape> kPresets[] = {
    {"llama-tiny", {"llama", 2, 128, 4, 2, 384, 1024, 2048}},
    {"llama-135m", {"llama", 30, 576, 9, 3, 1536, 49152, 8192, 1e5}},
    {"llama-1b", {"llama", 16, 2048, 32, 8, 8192, 128256, 8192, 5e5}},
    {"llama-7b", {"llama", 32, 4096, 32, 32, 11008, 32000, 4096, 1e4, false}},
    {"llama-13b", {"llama", 40, 5120, 40, 40, 13824, 32000, 4096, 1e4, false}},
    {"llama-30b", {"llama", 60, 6656, 52, 52, 17920, 32000, 2048, 1e4, false, 1e-6}},
    {"llama-65b", {"llama", 80, 8192, 64, 64, 22016, 32000, 2048, 1e4, false}},
    {"llama-70b", {"llama", 80, 8192, 64, 8, 28672, 128256, 8192, 5e5, false}},
    {"gpt-124m", {"gpt", 12, 768, 12, 0, 0, 50304, 1024}},
    {"gpt-1.5b", {"gpt", 48, 1536, 24, 0, 0, 50304, 2048}},
};

// Other families, at about 300M active parameters.
const std::pair<const char*, const char*> kFamilyPresets[] = {
    {"qwen3_5-300m", R"({
      "model_type": "qwen3_5_text", "architectures": ["Qwen3_5ForCausalLM"], "vocab_size": 49152,
      "hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 12, "num_attention_heads": 8,
      "num_key_value_heads": 2, "head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16,
      "max_position_embeddings": 8192, "tie_word_embeddings": true})"},
    {"qwen3_moe-300m", R"({
      "model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "vocab_size": 49152,
      "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 16, "num_attention_heads": 16,
      "num_key_value_heads": 4, "head_dim": 128, "moe_intermediate_size": 384, "num_experts": 64,
      "num_experts_per_tok": 8, "norm_topk_prob": true, "max_position_embeddings": 8192,
      "tie_word_embeddings": true})"},
    {"gemma4-300m", R"({
      "model_type": "gemma4_text", "architectures": ["Gemma4ForCausalLM"], "vocab_size": 49152,
      "hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 18, "num_attention_heads": 8,
      "num_key_value_heads": 1, "num_kv_shared_layers": 6, "use_double_wide_mlp": true,
      "hidden_size_per_layer_input": 128, "vocab_size_per_layer_input": 49152, "final_logit_softcapping": 30.0,
      "max_position_embeddings": 8192})"},
};

void fill_in_heads(Shape& s) {
  if (s.heads == 0) {
    s.heads = std::max<int64_t>(s.hidden / (s.head_width > 0 ? s.head_width : 64), 1);
    if (s.head_width == 0 && s.hidden % s.heads != 0)
      fail_input("--hidden {} does not divide into heads of about 64. Give --heads.", s.hidden);
  }
  if (s.head_width == 0 && s.hidden % s.heads != 0)
    fail_input("--hidden {} is not a multiple of --heads {}. Change one of them.", s.hidden, s.heads);
  if (s.head_width == 0) s.head_width = s.hidden / s.heads;
  if (s.kv_heads == 0) s.kv_heads = s.heads;
  if (s.heads % s.kv_heads != 0)
    fail_input("--heads {} is not a multiple of --kv-heads {}. Change one of them.", s.heads, s.kv_heads);
}

// With every default written out.
Shape completed(Shape s) {
  const bool gpt = s.arch == "gpt";
  fill_in_heads(s);
  s.norm = s.norm.value_or(gpt ? NormKind::layer : NormKind::rms);
  s.activation = activation_of(s);
  s.positions = s.positions.value_or(gpt ? Positions::learned : Positions::rope);
  s.biases = s.biases.value_or(gpt);
  s.scale_output_init = s.scale_output_init || gpt;
  if (s.ffn == 0) s.ffn = s.activation->gated ? round_up(8 * s.hidden / 3, 64) : 4 * s.hidden;
  if (s.context_length == 0) s.context_length = 2048;
  return s;
}

int64_t rotary_width(const Shape& s) {
  const auto width = static_cast<int64_t>(static_cast<double>(s.head_width) * s.rope_share);
  if (s.head_width % 2 != 0)
    fail_input("rotary positions need heads of an even width, not {}. Change --heads or --head-width.",
               s.head_width);
  if (width == 0 || width % 2 != 0)
    fail_input("--rope-share {} of a head of {} is {} columns, but they rotate in pairs. Change it.",
               s.rope_share, s.head_width, width);
  return width;
}

const char* name_of(Activation activation) {
  switch (activation) {
    case Activation::gelu_tanh: return "gelu_new";
    case Activation::gelu: return "gelu";
    case Activation::relu: return "relu";
    case Activation::silu: break;
  }
  return "silu";
}

Json gpt2_config(const Shape& s) {
  return {{"model_type", "gpt2"},
          {"architectures", {"GPT2LMHeadModel"}},
          {"vocab_size", s.vocabulary},
          {"n_embd", s.hidden},
          {"n_layer", s.layers},
          {"n_head", s.heads},
          {"n_inner", s.ffn},
          {"n_positions", s.context_length},
          {"activation_function", name_of(s.activation->function)},
          {"layer_norm_epsilon", s.norm_epsilon},
          {"attn_pdrop", s.attention_dropout},
          {"embd_pdrop", s.dropout},
          {"resid_pdrop", s.dropout},
          {"initializer_range", s.init_std},
          {"tie_word_embeddings", s.tied}};
}

// Adds what read_llama_sizes() reads.
Json with_shared_parts(Json config, const Shape& s) {
  config.update(Json{{"vocab_size", s.vocabulary},
                     {"hidden_size", s.hidden},
                     {"num_hidden_layers", s.layers},
                     {"num_attention_heads", s.heads},
                     {"num_key_value_heads", s.kv_heads},
                     {"head_dim", s.head_width},
                     {"intermediate_size", s.ffn},
                     {"max_position_embeddings", s.context_length},
                     {"hidden_act", name_of(s.activation->function)},
                     {"attention_dropout", s.attention_dropout},
                     {"initializer_range", s.init_std},
                     {"tie_word_embeddings", s.tied}});
  if (s.dropout > 0 || s.scale_output_init)
    config[kTrainingKey] = {{"hidden_dropout", s.dropout}, {"scale_output_init", s.scale_output_init}};
  return config;
}

Json llama_config(const Shape& s) {
  // Versions 4 and 5 of transformers look for theta in different places.
  return with_shared_parts({{"model_type", "llama"},
                            {"architectures", {"LlamaForCausalLM"}},
                            {"rms_norm_eps", s.norm_epsilon},
                            {"rope_theta", s.rope_theta},
                            {"rope_parameters", {{"rope_type", "default"}, {"rope_theta", s.rope_theta}}},
                            {"attention_bias", *s.biases},
                            {"mlp_bias", *s.biases}},
                           s);
}

Json custom_config(const Shape& s) {
  const bool rope = s.positions == Positions::rope;
  Json config{{"model_type", kCustomType},
              {"format_version", kCustomVersion},
              {"norm", s.norm == NormKind::rms ? "rmsnorm" : "layernorm"},
              {"norm_eps", s.norm_epsilon},
              {"gated", s.activation->gated},
              {"bias", *s.biases},
              {"positions", rope                                ? "rope"
                            : s.positions == Positions::learned ? "learned"
                                                                : "none"}};
  if (rope) config.update(Json{{"rope_theta", s.rope_theta}, {"rotary_dim", rotary_width(s)}});
  return with_shared_parts(std::move(config), s);
}

}  // namespace

ActivationOp activation_of(const Shape& s) {
  return s.activation.value_or(s.arch == "gpt" ? ActivationOp{Activation::gelu_tanh}
                                               : ActivationOp{Activation::silu, true});
}

Json config_of(const Shape& shape) {
  if (shape.arch == "lstm") return lstm_config(shape);
  const Shape s = completed(shape);
  const bool gated = s.activation->gated;
  if (s.norm == NormKind::layer && s.positions == Positions::learned && !gated && *s.biases &&
      s.kv_heads == s.heads && s.heads * s.head_width == s.hidden)
    return gpt2_config(s);
  if (s.norm == NormKind::rms && s.positions == Positions::rope && gated && rotary_width(s) == s.head_width &&
      s.hidden % s.heads == 0)
    return llama_config(s);
  return custom_config(s);
}

Json config_of(const std::string& name) {
  std::string names;
  for (const auto& [preset, shape] : kPresets) {
    if (name == preset) return config_of(shape);
    names += fmt::format("{}, ", preset);
  }
  for (const auto& [preset, config] : kFamilyPresets) {
    if (name == preset) return parse_json(config, preset);
    names += fmt::format("{}, ", preset);
  }
  std::error_code ignored;
  if (!std::filesystem::exists(name, ignored))
    fail_input("--shape {}: no such preset or file. Use {}or a config.json.", name, names);
  const Json config =
      read_json_object(std::filesystem::is_directory(name) ? Path(name) / "config.json" : Path(name));
  return text_config(Config(config, name)).json();  // a new model has no vision tower
}

}  // namespace lathe
