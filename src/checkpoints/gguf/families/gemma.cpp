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

}  // namespace

void describe_gemma3(GgufNetwork& network) {
  describe_gemma_block(network);
  network.add_one_to_norms();
  network.add_periodic_windows();
  add_rope(network);
  // llama.cpp has no key for the scale of the scores, and tells the 27B model's by its 62 layers. The norm of
  // the queries makes up for any difference.
  const DecoderSpec& spec = network.spec;
  const int64_t assumed =
      spec.layers.size() == 62 ? spec.width / network.heads().query : network.heads().width;
  const auto correction = static_cast<float>(spec.layers.front().attention.scale * std::sqrt(assumed));
  network.edit("q_norm", [correction](std::span<float> values) {
    for (float& value : values) value *= correction;
  });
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

}  // namespace lathe
