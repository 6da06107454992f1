#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "checkpoints/gguf/families/families.h"
#include "checkpoints/gguf/rope.h"

namespace lathe {
namespace {

void describe_gemma_block(GgufNetwork& network) {
  const DecoderSpec& spec = network.spec;
  network.require_no_biases();
  if (spec.layers.front().mlp.activation.function != Activation::gelu_tanh)
    network.refuse("hidden_activation", "runs this family with gelu_pytorch_tanh only");
  if (spec.rope->scale != 1)
    network.refuse(network.config.is_set("rope_scaling") ? "rope_scaling" : "rope_parameters",
                   "may apply an attention factor to this family's sliding layers too");
  network.rename({{"post_attention_layernorm", "post_attention_norm"},
                  {"pre_feedforward_layernorm", "ffn_norm"},
                  {"post_feedforward_layernorm", "post_ffw_norm"}});
  network.add_real("final_logit_softcapping", spec.logit_cap);
  if (spec.local_rope) network.add_real("rope.freq_base_swa", unscaled_base(network, *spec.local_rope));
}

void add_gemma4_layers(GgufNetwork& network) {
  const std::vector<LayerSpec>& layers = network.spec.layers;
  const int64_t owners =
      std::ranges::count(layers, -1, [](const auto& layer) { return layer.attention.kv_layer; });
  std::vector<bool> slides;
  // llama.cpp wants the sliding layers' settings even if there are none.
  int64_t window = network.spec.context_length, width = network.heads().width;
  for (const LayerSpec& layer : layers) {
    const AttentionSpec& attention = layer.attention;
    slides.push_back(attention.window > 0);
    if (attention.kv_layer >= 0 && attention.kv_layer != owners - (slides.back() ? 2 : 1))
      network.refuse("num_kv_shared_layers",
                     "needs a sliding layer and then a full one before the shared layers");
    if (!slides.back()) continue;
    window = attention.window;
    width = attention.heads.width;
  }
  network.has_windows = true;
  network.file.add_list(network.key("attention.sliding_window_pattern"), slides);
  network.add_count("attention.sliding_window", window);
  network.add_count("attention.shared_kv_layers", std::ssize(layers) - owners);
  for (const char* name :
       {"attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"})
    network.add_count(name, width);
}

// llama.cpp has no key for query_pre_attn_scalar, and tells the 27B model's by its 62 layers.
int64_t gemma3_score_width(int64_t layers, int64_t width, const Heads& heads) {
  return layers == 62 ? width / heads.query : heads.width;
}

void import_gemma_block(GgufConfigReader& reader) {
  reader.read_windows(6);
  if (const double cap = reader.settings.number("final_logit_softcapping", 0); cap > 0)
    reader.config["final_logit_softcapping"] = cap;
}

// Gemma 4's full layers turn only their fastest pairs. The file gives the others a huge divisor.
Json gemma4_rope(GgufConfigReader& reader) {
  Json rope = reader.rope();
  if (!reader.settings.has_tensor("rope_freqs.weight") || rope["rope_type"] != "longrope") return rope;
  const auto divisors = rope["short_factor"].get<std::vector<double>>();
  const auto still = std::ranges::find_if(divisors, [&](double value) { return value != divisors.front(); });
  if (!std::all_of(still, divisors.end(), [](double value) { return value > 1e20; })) return rope;
  return {{"rope_type", "proportional"},
          {"rope_theta", rope["rope_theta"]},
          {"factor", divisors.front()},
          {"partial_rotary_factor", reader.share_of_head(2 * (still - divisors.begin()))}};
}

}  // namespace

void describe_gemma3(GgufNetwork& network) {
  describe_gemma_block(network);
  network.add_one_to_norms();
  network.add_periodic_windows();
  add_rope(network);
  // The norm of the queries makes up for any other scale of the scores.
  const DecoderSpec& spec = network.spec;
  const int64_t assumed = gemma3_score_width(std::ssize(spec.layers), spec.width, network.heads());
  const auto correction = static_cast<float>(spec.layers.front().attention.scale * std::sqrt(assumed));
  if (std::abs(correction - 1) > 1e-6) network.rules.at("q_norm").change.factor = correction;
}

void describe_gemma4(GgufNetwork& network) {
  const DecoderSpec& spec = network.spec;
  describe_gemma_block(network);
  add_gemma4_layers(network);
  network.add_vector("rope_freqs.weight",
                     rope_divisors(spec.rope->frequencies, add_rope_for_divisors(network)));
  network.add_count("embedding_length_per_layer_input", spec.per_layer_width);
  network.rename({{"layer_scalar", "layer_output_scale.weight"},
                  {"per_layer_model_projection", "per_layer_model_proj"},
                  {"per_layer_projection_norm", "per_layer_proj_norm"},
                  {"per_layer_input_gate", "inp_gate"},
                  {"per_layer_projection", "proj"},
                  {"post_per_layer_input_norm", "post_norm"}});
  // Any rows past the vocabulary are left out.
  network.rules["embed_tokens_per_layer"] = {
      {"per_layer_token_embd"}, {spec.vocabulary, spec.per_layer_width * std::ssize(spec.layers)}};
}

void import_gemma3(GgufConfigReader& reader) {
  import_gemma_block(reader);
  reader.set_rope_by_kind(reader.rope(), 10000);
  const auto heads = reader.config["num_attention_heads"].get<int64_t>();
  reader.config["query_pre_attn_scalar"] =
      gemma3_score_width(reader.layers, reader.width, {heads, 0, reader.head_width});
}

void import_gemma4(GgufConfigReader& reader) {
  GgufSettings& s = reader.settings;
  Json& config = reader.config;
  import_gemma_block(reader);
  reader.set_rope_by_kind(gemma4_rope(reader), 10000);
  const auto kinds = config["layer_types"].get<std::vector<std::string>>();
  if (kinds.back() != "full_attention")
    s.refuse("attention.sliding_window_pattern", "Lathe needs full attention in the last layer.");
  const auto first = [&](const char* kind) {
    return (std::ranges::find(kinds, kind) - kinds.begin()) % reader.layers;
  };
  const int64_t sliding_width = s.count("attention.key_length_swa"), full = first("full_attention");
  for (const char* name : {"attention.value_length_swa", "rope.dimension_count_swa"})
    s.expect(name, sliding_width);
  config.update({{"head_dim", sliding_width},
                 {"global_head_dim", reader.head_width},
                 {"num_key_value_heads", reader.key_value_heads[first("sliding_attention")]},
                 {"num_global_key_value_heads", reader.key_value_heads[full]},
                 {"attention_k_eq_v", !s.has_tensor(fmt::format("blk.{}.attn_v.weight", full))},
                 {"num_kv_shared_layers", s.index("attention.shared_kv_layers", 0)},
                 {"use_double_wide_mlp", reader.mlp_widths.back() != reader.mlp_widths.front()},
                 {"hidden_size_per_layer_input", s.index("embedding_length_per_layer_input", 0)},
                 {"vocab_size_per_layer_input", config["vocab_size"]}});
}

}  // namespace lathe
