#include <utility>

#include "models/layers/attention.h"
#include "models/layers/decoder.h"
#include "models/layers/mlp.h"
#include "models/registry.h"

namespace lathe {
namespace {

Value gpt2_block(const Scope& s, Value x, Value angles, const LayerSpec& layer) {
  Value h = norm(s / "ln_1", x, layer.norm);
  h = self_attention(s / "attn", h, angles, layer.attention, {.qkv = {"c_attn"}, .output = "c_proj"});
  x = residual(s / "attn", x, h, layer.residual_dropout);
  h = norm(s / "ln_2", x, layer.norm);
  h = mlp(s / "mlp", h, layer.mlp, {.up = "c_fc", .down = "c_proj"});
  return residual(s / "mlp", x, h, layer.residual_dropout);
}

Architecture build_gpt2(const Config& config) {
  DecoderSpec spec{
      .vocabulary = config.count("vocab_size", 50257),
      .width = config.count("n_embd", 768),
      .context_length = config.count("n_positions", 1024),
      .learned_positions = true,
      .embedding_dropout = config.probability("embd_pdrop", 0.1),
      .final_norm = {NormKind::layer, static_cast<float>(config.number("layer_norm_epsilon", 1e-5))},
      .tied = config.flag("tie_word_embeddings", true),
      .init_std = static_cast<float>(config.number("initializer_range", 0.02))};
  const int64_t layers = config.layer_count("n_layer", 12), head_count = config.count("n_head", 12);
  if (spec.width % head_count != 0) config.refuse("n_head", "it must divide n_embd.");
  const Heads heads{head_count, head_count, spec.width / head_count};
  // transformers' Conv1D stores its weight as [in, out].
  const LinearStyle inner{.init_std = spec.init_std, .bias = true, .stored_transposed = true},
      outer{.init_std = residual_init_std(spec.init_std, layers), .bias = true, .stored_transposed = true};
  spec.layers.assign(
      layers, {.norm = spec.final_norm,
               .attention = {.heads = heads,
                             .scale = config.flag("scale_attn_weights", true) ? attention_scale(heads) : 1,
                             .dropout = config.probability("attn_pdrop", 0.1),
                             .qkv = inner,
                             .output = outer},
               .mlp = {.width = config.count("n_inner", 4 * spec.width),
                       .activation = {config.activation("activation_function", "gelu_new")},
                       .up = inner,
                       .down = outer},
               .residual_dropout = config.probability("resid_pdrop", 0.1)});
  if (config.flag("scale_attn_by_inverse_layer_idx", false)) {
    for (int64_t i = 0; i < layers; ++i) spec.layers[i].attention.scale /= static_cast<float>(i + 1);
  }
  Architecture architecture = build_decoder(std::move(spec), gpt2_block,
                                            {.base_prefix = "transformer",
                                             .token_embedding = "wte",
                                             .position_embedding = "wpe",
                                             .blocks = "h",
                                             .final_norm = "ln_f"});
  architecture.ignored_endings = {".attn.bias", ".attn.masked_bias"};
  return architecture;
}

}  // namespace

extern const Family kGpt2{"gpt2", build_gpt2};

}  // namespace lathe
