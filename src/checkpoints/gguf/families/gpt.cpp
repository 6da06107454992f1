// The families with layer norms and an MLP without a gate.
#include "checkpoints/gguf/families/families.h"
#include "checkpoints/gguf/rope.h"

namespace lathe {

void describe_gpt2(GgufNetwork& network) {
  if (network.spec.layers.front().mlp.activation.function != Activation::gelu_tanh)
    network.refuse("activation_function", "runs GPT-2 with gelu_new only");
  if (!network.config.flag("scale_attn_weights", true))
    network.refuse("scale_attn_weights", "always scales attention");
  if (network.config.flag("scale_attn_by_inverse_layer_idx", false))
    network.refuse("scale_attn_by_inverse_layer_idx", "scales attention alike in every layer");
  network.rename({{"wte", "token_embd"},
                  {"wpe", "position_embd"},
                  {"ln_f", "output_norm"},
                  {"ln_1", "attn_norm"},
                  {"c_attn", "attn_qkv"},
                  {"attn.c_proj", "attn_output"},
                  {"ln_2", "ffn_norm"},
                  {"c_fc", "ffn_up"},
                  {"mlp.c_proj", "ffn_down"}});
}

void describe_gpt_neox(GgufNetwork& network) {
  const LayerSpec& layer = network.spec.layers.front();
  // llama.cpp runs every published model of this family with the tanh approximation of its exact GELU.
  const Activation function = layer.mlp.activation.function;
  if (function != Activation::gelu && function != Activation::gelu_tanh)
    network.refuse("hidden_act", "runs this family with gelu only");
  network.needs_head = true;
  network.file.add_flag(network.key("use_parallel_residual"), layer.parallel_residual);
  network.rename({{"embed_in", "token_embd"},
                  {"final_layer_norm", "output_norm"},
                  {"query_key_value", "attn_qkv"},
                  {"dense", "attn_output"},
                  {"dense_h_to_4h", "ffn_up"},
                  {"dense_4h_to_h", "ffn_down"}});
  // The checkpoint has each head's query, key and value in turn. llama.cpp has all the queries first.
  network.rules.at("query_key_value").rows = {network.heads().query, 3, network.heads().width};
  if (!layer.attention.qkv.bias) {
    network.add_zeros_to_each_block("attn_qkv.bias", 3 * network.spec.width);
    network.add_zeros_to_each_block("attn_output.bias", network.spec.width);
  }
  add_rope(network);
}

void import_gpt2(GgufConfigReader& reader) {
  reader.config["architectures"] = Json::array({"GPT2LMHeadModel"});
  for (const auto& [from, to] : {std::pair{"hidden_size", "n_embd"},
                                 {"intermediate_size", "n_inner"},
                                 {"num_hidden_layers", "n_layer"},
                                 {"num_attention_heads", "n_head"},
                                 {"max_position_embeddings", "n_positions"},
                                 {"layer_norm_eps", "layer_norm_epsilon"}})
    reader.rename(from, to);
  for (const char* key : {"num_key_value_heads", "head_dim"}) reader.config.erase(key);
}

void import_gpt_neox(GgufConfigReader& reader) {
  reader.config["use_parallel_residual"] = reader.settings.flag("use_parallel_residual", true);
  reader.config["rope_parameters"] = reader.rope(/*is_partial=*/true);
}

}  // namespace lathe
