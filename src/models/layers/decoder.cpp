#include "models/layers/decoder.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace lathe {

Value residual(const Scope& s, Value x, Value update, float dropout_rate) {
  return add(s, x, dropout(s, update, dropout_rate));
}

float residual_init_std(float init_std, int64_t layers) {
  return init_std / std::sqrt(2.0f * static_cast<float>(layers));
}

Architecture build_decoder(DecoderSpec spec, const Block& block, const DecoderNames& names) {
  Architecture a{.context_length = spec.context_length,
                 .context_is_hard_limit = spec.learned_positions,
                 .optional_prefix = names.base_prefix + "."};
  const Scope root{a.graph}, s = root / names.base_prefix;
  a.embedding = table(s / names.token_embedding, spec.vocabulary, spec.width, spec.init_std);
  const auto table_for = [&](RopeChoice choice, const std::optional<RopeTableOp>& op) {
    const auto uses = [&](const LayerSpec& layer) { return layer.attention.rope == choice; };
    if (!op || std::none_of(spec.layers.begin(), spec.layers.end(), uses)) return Value{};
    if (op->short_length > 0) a.short_length = op->short_length;
    return rope_table(s / "rotary_emb", *op);
  };
  // By RopeChoice.
  const Value angles[] = {
      table_for(RopeChoice::global, spec.rope), table_for(RopeChoice::local, spec.local_rope), {}};
  Value x = embedding(s / names.token_embedding, a.embedding, Input::ids);
  x = scale(s / names.token_embedding, x, spec.embedding_scale);
  if (spec.learned_positions) {
    const Scope positions = s / names.position_embedding;
    const int32_t rows = table(positions, spec.context_length, spec.width, spec.init_std);
    x = add(s, x, embedding(positions, rows, Input::positions));
  }
  x = dropout(s, x, spec.embedding_dropout);
  for (int64_t i = 0; i < std::ssize(spec.layers); ++i)
    x = block((s / names.blocks)[i], x, angles[static_cast<int>(spec.layers[i].attention.rope)],
              spec.layers[i]);
  x = norm(s / names.final_norm, x, spec.final_norm);
  a.head = spec.tied ? a.embedding : table(root / "lm_head", spec.vocabulary, spec.width, spec.init_std);
  logits(root / "lm_head", scale(root / "lm_head", x, spec.logit_scale), a.head);
  a.graph.logit_cap = spec.logit_cap;
  a.description = std::make_shared<const DecoderSpec>(std::move(spec));
  return a;
}

}  // namespace lathe
