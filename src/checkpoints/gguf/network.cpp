#include "checkpoints/gguf/network.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace lathe {

GgufNetwork::GgufNetwork(GgufFile& file, Config config, const DecoderSpec& spec,
                         std::string_view architecture)
    : file(file), config(std::move(config)), spec(spec), architecture(architecture) {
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
  file.add_tensor({name, DType::f32, {size}, [values = std::move(values)] { return values.data(); }});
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
    if (!ending.ends_with("norm")) continue;
    rule.edits.emplace_back([](std::span<float> values) {
      for (float& value : values) value += 1;
    });
  }
}

void GgufNetwork::interleave_rotary_rows() {
  const Heads all = heads();
  for (const auto& [ending, rows] :
       {std::pair{"q_proj", all.query_width()}, std::pair{"k_proj", all.key_value_width()}}) {
    edit(ending, [all, rows = rows](std::span<float> values) {
      swap_axes(values, 2, all.width / 2, std::ssize(values) / rows);
    });
  }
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
  config.refuse(setting, fmt::format("llama.cpp {}. Use --format hf.", behaviour));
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

void swap_axes(std::span<float> values, int64_t first, int64_t second, int64_t run) {
  // It follows the permutation's cycles, because a copy of a layer's experts could take gigabytes.
  const int64_t runs = first * second;
  const auto place_of = [&](int64_t index) { return index % second * first + index / second; };
  for (float* group = values.data(); group != values.data() + values.size(); group += runs * run) {
    std::vector<bool> placed(runs);
    for (int64_t start = 0; start < runs; ++start) {
      float* held = group + start * run;
      for (int64_t to = place_of(start); to != start && !placed[to]; to = place_of(to)) {
        std::swap_ranges(held, held + run, group + to * run);
        placed[to] = true;
      }
      placed[start] = true;
    }
  }
}

}  // namespace lathe
