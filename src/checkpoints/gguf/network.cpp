#include "checkpoints/gguf/network.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "models/model.h"

namespace lathe {

GgufNetwork::GgufNetwork(GgufFile& file, Config config, DecoderSpec description,
                         std::string_view architecture)
    : file(file), config(std::move(config)), spec(std::move(description)), architecture(architecture) {
  rename({{"embed_tokens", "token_embd"},
          {"norm", "output_norm"},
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
          {"down_proj", "ffn_down"}});
  for (const LayerSpec& layer : spec.layers)
    key_value_heads.push_back(static_cast<int32_t>(layer.attention.heads.key_value));
}

std::string GgufNetwork::key(std::string_view name) const { return fmt::format("{}.{}", architecture, name); }

void GgufNetwork::add_vector(const std::string& name, std::vector<float> values) const {
  const int64_t size = std::ssize(values);
  file.add_tensor(
      {name, &block_format(BlockType::f32), {size}, [values = std::move(values)] { return values.data(); }});
}

void GgufNetwork::add_zeros_to_each_block(std::string_view name, int64_t width) const {
  for (size_t i = 0; i < spec.layers.size(); ++i)
    add_vector(fmt::format("blk.{}.{}", i, name), std::vector<float>(width));
}

void GgufNetwork::rename(std::initializer_list<std::pair<const char*, const char*>> endings_and_names) {
  for (const auto& [ending, name] : endings_and_names) rules[ending].names = {name};
}

void GgufNetwork::add_one_to_norms() {
  for (auto& [ending, rule] : rules) {
    if (ending.ends_with("norm")) rule.change.offset = 1;
  }
}

void GgufNetwork::interleave_rotary_rows() {
  for (const char* ending : {"q_proj", "k_proj"}) rules.at(ending).rows = {2, heads().width / 2};
}

void GgufNetwork::allow_missing_biases(std::initializer_list<const char*> endings) {
  for (const char* ending : endings) rules.at(ending).optional_bias = true;
}

int64_t GgufNetwork::period_of(const std::function<bool(const LayerSpec&)>& marked) const {
  const int64_t period = std::ranges::find_if(spec.layers, marked) - spec.layers.begin() + 1;
  for (int64_t i = 0; i < std::ssize(spec.layers); ++i) {
    if (marked(spec.layers[i]) != ((i + 1) % period == 0))
      refuse("layer_types", "needs full attention in exactly every n-th layer of this family");
  }
  return period;
}

void GgufNetwork::add_periodic_windows() {
  has_windows = true;
  const int64_t period = period_of([](const LayerSpec& layer) { return layer.attention.window == 0; });
  if (period == 1) return;
  add_count("attention.sliding_window", spec.layers.front().attention.window);
  add_count("attention.sliding_window_pattern", period);
}

void GgufNetwork::refuse(const std::string& setting, std::string_view behaviour) const {
  config.refuse(setting, fmt::format("llama.cpp {}. {}", behaviour,
                                     is_loading ? "Use the original model." : "Use --format hf."));
}

void GgufNetwork::require_silu() const {
  if (spec.layers.front().mlp.activation.function != Activation::silu)
    refuse("hidden_act", "runs this family with silu only");
}

void GgufNetwork::require_no_biases() const {
  for (const LayerSpec& layer : spec.layers) {
    if (layer.attention.qkv.bias) refuse("attention_bias", "runs this family without biases");
    if (layer.mlp.up.bias) refuse("mlp_bias", "runs this family without biases");
  }
}

void GgufNetwork::require_heads_to_fill_width() const {
  if (heads().query_width() != spec.width)
    refuse("head_dim", "needs this family's heads to fill the hidden size");
}

std::optional<TensorPlace> GgufNetwork::find_place(const std::string& name) const {
  const bool has_suffix = name.ends_with(".weight") || name.ends_with(".bias");
  const std::string module = has_suffix ? name.substr(0, name.rfind('.')) : name;
  const size_t dot = module.find_first_of("0123456789") - 1;
  const bool in_block = dot < module.size() && module[dot] == '.';
  const std::string block = in_block ? "blk" + module.substr(dot, module.find('.', dot + 1) + 1 - dot) : "";
  for (size_t start = 0;; ++start) {
    if (const auto rule = rules.find(module.substr(start)); rule != rules.end())
      return TensorPlace{block, name.substr(module.size()), rule->second};
    start = module.find('.', start);
    if (start == module.npos) return {};
  }
}

TensorPlace GgufNetwork::place_of(const std::string& name, const Model& model) const {
  if (std::optional<TensorPlace> place = find_place(name)) return *std::move(place);
  fail_input("{}: llama.cpp has no place for the tensor {}. Use --format hf.", model.name, name);
}

}  // namespace lathe
