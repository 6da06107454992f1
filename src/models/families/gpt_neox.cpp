// GPT-NeoX and Pythia have layer norms and partial RoPE. Attention and the MLP may read the same input.
#include <utility>

#include "core/json.h"
#include "models/families/llama.h"
#include "models/layers/rope.h"

namespace lathe {
namespace {

Value neox_attention(const Scope& s, Value x, Value angles, const AttentionSpec& spec) {
  const int64_t width = spec.heads.width, heads = spec.heads.query;
  // Each head has its query, its key and its value in turn.
  const Value by_head = linear(s / "query_key_value", x, spec.heads.total_width(), spec.qkv);
  const auto part = [&](int64_t index) { return Columns{by_head, index * width, width, heads, 3 * width}; };
  const Value attended = attend(s, gather_columns(s, {part(0), part(1), part(2)}), angles, spec);
  return linear(s / "dense", attended, s.graph[x].cols, spec.output);
}

Value neox_block(const Scope& s, Value x, Value angles, const LayerSpec& layer) {
  Value h =
      neox_attention(s / "attention", norm(s / "input_layernorm", x, layer.norm), angles, layer.attention);
  const Value sum = residual(s / "attention", x, h, layer.residual_dropout);
  h = norm(s / "post_attention_layernorm", layer.parallel_residual ? x : sum, layer.norm);
  h = mlp(s / "mlp", h, layer.mlp, {.up = "dense_h_to_4h", .down = "dense_4h_to_h"});
  return residual(s / "mlp", sum, h, layer.residual_dropout);
}

// Older configs have names of their own for RoPE's settings.
Config with_usual_rope_keys(const Config& config) {
  Json json = config.json();
  json["rope_theta"] = config.positive("rotary_emb_base", 10000);
  json["partial_rotary_factor"] = config.number("rotary_pct", 0.25);
  return Config::of(std::move(json), config.file());
}

Architecture build_gpt_neox(const Config& config) {
  DecoderSpec spec = read_llama_sizes(config, {});
  const Heads heads = spec.layers.front().attention.heads;
  if (heads.group() != 1) config.refuse("num_key_value_heads", "this family has one for each query head.");
  if (heads.query_width() != spec.width)
    config.refuse(config.has("head_dim") ? "head_dim" : "num_attention_heads",
                  "the heads must fill hidden_size.");
  check_rotary_heads(config, heads);
  spec.rope = read_partial_rope(with_usual_rope_keys(config), heads.width, spec.context_length);
  spec.final_norm = {NormKind::layer, static_cast<float>(config.number("layer_norm_eps", 1e-5))};
  spec.embedding_dropout = config.probability("hidden_dropout", 0);
  for (LayerSpec& layer : spec.layers) {
    layer.norm = spec.final_norm;
    layer.attention.qkv.bias = layer.attention.output.bias = config.flag("attention_bias", true);
    layer.mlp.up.bias = layer.mlp.down.bias = true;
    layer.mlp.activation = {config.activation("hidden_act", "gelu")};
    layer.residual_dropout = spec.embedding_dropout;
    layer.parallel_residual = config.flag("use_parallel_residual", true);
  }
  Architecture architecture = build_decoder(
      std::move(spec), neox_block,
      {.base_prefix = "gpt_neox", .token_embedding = "embed_in", .final_norm = "final_layer_norm"});
  architecture.ignored_endings = {".attention.bias", ".attention.masked_bias", "rotary_emb.inv_freq"};
  architecture.old_head_name = "embed_out.weight";
  return architecture;
}

}  // namespace

extern const Family kGptNeoX{"gpt_neox", build_gpt_neox};

}  // namespace lathe
