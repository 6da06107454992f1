#include "models/layers/transformer.h"

#include <cmath>

namespace lathe {
namespace {

LinearStyle inner_style(const TransformerParts& c, bool bias) {
  return {c.init_std, bias, c.stored_transposed};
}

LinearStyle outer_style(const TransformerParts& c, bool bias) {
  // Each block adds to the residual stream twice; smaller weights keep its variance from growing with depth.
  const float shrink = c.scale_output_init ? std::sqrt(2.0f * static_cast<float>(c.layers)) : 1;
  return {c.init_std / shrink, bias, c.stored_transposed};
}

Value self_attention(const Scope& s, Value x, Value angles, const TransformerParts& c) {
  const Heads& heads = c.heads;
  const LinearStyle style = inner_style(c, c.qkv_bias);
  Value qkv = c.names.qkv ? linear(s / c.names.qkv, x, heads.total_width(), style)
                          : linear_group(s, x,
                                         {{"q_proj", heads.query_width()},
                                          {"k_proj", heads.key_value_width()},
                                          {"v_proj", heads.key_value_width()}},
                                         style);
  if (c.head_norm) qkv = head_norm(s / "q_norm", s / "k_norm", qkv, heads, c.norm.epsilon);
  if (angles) qkv = rope(s, qkv, angles, heads);
  const float scale = (c.scale_scores ? 1 / std::sqrt(static_cast<float>(heads.width)) : 1) /
                      static_cast<float>(c.scale_by_layer ? s.block + 1 : 1);
  const AttentionOp op{heads, scale, c.windows.empty() ? 0 : c.windows[s.block]};
  return linear(s / c.names.attention_output, attention(s, qkv, op, c.attention_dropout), c.width,
                outer_style(c, c.output_bias));
}

Value feed_forward(const Scope& s, Value x, const TransformerParts& c) {
  const LinearStyle style = inner_style(c, c.mlp_bias);
  const Value wide = c.activation.gated
                         ? linear_group(s, x, {{"gate_proj", c.mlp_width}, {c.names.up, c.mlp_width}}, style)
                         : linear(s / c.names.up, x, c.mlp_width, style);
  return linear(s / c.names.down, activation(s, wide, c.activation), c.width, outer_style(c, c.mlp_bias));
}

Value block(const Scope& s, Value x, Value angles, const TransformerParts& c) {
  const Scope attn = s / c.names.attention, mlp = s / "mlp";
  const Value mixed = self_attention(attn, norm(s / c.names.attention_norm, x, c.norm), angles, c);
  x = add(attn, x, dropout(attn, mixed, c.residual_dropout));
  const Value changed = feed_forward(mlp, norm(s / c.names.mlp_norm, x, c.norm), c);
  return add(mlp, x, dropout(mlp, changed, c.residual_dropout));
}

}  // namespace

Architecture build_transformer(const TransformerParts& c) {
  const TransformerNames& names = c.names;
  Architecture a{.context_length = c.context_length,
                 .context_is_hard_limit = c.learned_positions,
                 .optional_prefix = std::string(names.base_prefix) + "."};
  const Scope root{a.graph}, s = root / names.base_prefix;
  a.embedding = table(s / names.token_embedding, c.vocabulary, c.width, c.init_std);
  const Value angles = c.rope ? rope_table(s / "rotary_emb", *c.rope) : Value{};
  Value x = embedding(s / names.token_embedding, a.embedding, Input::ids);
  if (c.learned_positions) {
    const int32_t position_embedding =
        table(s / names.position_embedding, c.context_length, c.width, c.init_std);
    x = add(s, x, embedding(s / names.position_embedding, position_embedding, Input::positions));
  }
  x = dropout(s, x, c.embedding_dropout);
  for (int64_t layer = 0; layer < c.layers; ++layer) x = block((s / names.blocks)[layer], x, angles, c);
  x = norm(s / names.final_norm, x, c.norm);
  a.head = c.tied ? a.embedding : table(root / "lm_head", c.vocabulary, c.width, c.init_std);
  logits(root / "lm_head", x, a.head);
  return a;
}

TransformerParts read_shared_parts(const Config& config, int64_t usual_kv_heads, int64_t usual_head_width) {
  TransformerParts c{.vocabulary = config.count("vocab_size"),
                     .width = config.count("hidden_size"),
                     .mlp_width = config.count("intermediate_size"),
                     .layers = read_layer_count(config, "num_hidden_layers"),
                     .context_length = config.count("max_position_embeddings", 2048)};
  const int64_t query = config.count("num_attention_heads");
  c.heads = {query, config.count("num_key_value_heads", usual_kv_heads > 0 ? usual_kv_heads : query),
             config.count("head_dim", usual_head_width > 0 ? usual_head_width : c.width / query)};
  if (query % c.heads.key_value != 0)
    config.refuse("num_key_value_heads", "it must divide num_attention_heads.");
  c.tied = config.flag("tie_word_embeddings", false);
  c.init_std = static_cast<float>(config.number("initializer_range", 0.02));
  c.attention_dropout = config.probability("attention_dropout", 0);
  const Config training = config.section(kTrainingKey);
  c.embedding_dropout = c.residual_dropout = training.probability("hidden_dropout", 0);
  c.scale_output_init = training.flag("scale_output_init", false);
  return c;
}

void check_rotary_heads(const Config& config, const Heads& heads) {
  if (heads.width > 0 && heads.width % 2 == 0 && heads.width <= 4096) return;
  config.refuse(config.has("head_dim") ? "head_dim" : "num_attention_heads",
                "rotary positions need heads of an even width, up to 4096.");
}

}  // namespace lathe
