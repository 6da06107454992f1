#include "models/layers/decoder.h"

#include <cmath>
#include <utility>

namespace lathe {

Value residual(const Scope& s, Value x, Value update, float dropout_rate) {
  return add(s, x, dropout(s, update, dropout_rate));
}

float residual_init_std(float init_std, int64_t layers) {
  return init_std / std::sqrt(2.0f * static_cast<float>(layers));
}

Architecture build_decoder(DecoderSpec spec, Block block, const DecoderNames& names) {
  Architecture a{.context_length = spec.context_length,
                 .context_is_hard_limit = spec.learned_positions,
                 .optional_prefix = names.base_prefix + "."};
  const Scope root{a.graph}, s = root / names.base_prefix;
  a.embedding = table(s / names.token_embedding, spec.vocabulary, spec.width, spec.init_std);
  const Value angles = spec.rope ? rope_table(s / "rotary_emb", *spec.rope) : Value{};
  Value x = embedding(s / names.token_embedding, a.embedding, Input::ids);
  if (spec.learned_positions) {
    const Scope positions = s / names.position_embedding;
    const int32_t rows = table(positions, spec.context_length, spec.width, spec.init_std);
    x = add(s, x, embedding(positions, rows, Input::positions));
  }
  x = dropout(s, x, spec.embedding_dropout);
  for (int64_t i = 0; i < std::ssize(spec.layers); ++i)
    x = block((s / names.blocks)[i], x, angles, spec.layers[i]);
  x = norm(s / names.final_norm, x, spec.final_norm);
  a.head = spec.tied ? a.embedding : table(root / "lm_head", spec.vocabulary, spec.width, spec.init_std);
  logits(root / "lm_head", x, a.head);
  a.description = std::move(spec);
  return a;
}

}  // namespace lathe
