#include "models/layers/transformer.h"

namespace lathe {

Architecture read_gpt2(const Config& config) {
  TransformerParts c{.names = {.base_prefix = "transformer",
                               .token_embedding = "wte",
                               .position_embedding = "wpe",
                               .blocks = "h",
                               .final_norm = "ln_f",
                               .attention_norm = "ln_1",
                               .attention = "attn",
                               .qkv = "c_attn",
                               .attention_output = "c_proj",
                               .mlp_norm = "ln_2",
                               .up = "c_fc",
                               .down = "c_proj"},
                     .vocabulary = config.count("vocab_size", 50257),
                     .width = config.count("n_embd", 768),
                     .layers = config.has("n_layer") ? read_layer_count(config, "n_layer") : 12,
                     .context_length = config.count("n_positions", 1024),
                     .learned_positions = true,
                     .stored_transposed = true,
                     .scale_output_init = true};
  c.mlp_width = config.count("n_inner", 4 * c.width);
  const int64_t heads = config.count("n_head", 12);
  if (c.width % heads != 0) config.refuse("n_head", "it must divide n_embd.");
  c.heads = {heads, heads, c.width / heads};
  c.norm = {NormKind::layer, static_cast<float>(config.number("layer_norm_epsilon", 1e-5))};
  c.init_std = static_cast<float>(config.number("initializer_range", 0.02));
  c.qkv_bias = c.output_bias = c.mlp_bias = true;
  c.activation = {config.activation("activation_function", "gelu_new")};
  c.embedding_dropout = config.probability("embd_pdrop", 0.1);
  c.attention_dropout = config.probability("attn_pdrop", 0.1);
  c.residual_dropout = config.probability("resid_pdrop", 0.1);
  c.scale_scores = config.flag("scale_attn_weights", true);
  c.scale_by_layer = config.flag("scale_attn_by_inverse_layer_idx", false);
  c.tied = config.flag("tie_word_embeddings", true);
  Architecture architecture = build_transformer(c);
  architecture.ignored_endings = {".attn.bias", ".attn.masked_bias"};
  return architecture;
}

}  // namespace lathe
