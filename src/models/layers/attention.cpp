#include "models/layers/attention.h"

#include <cmath>

namespace lathe {

float attention_scale(const Heads& heads) { return 1 / std::sqrt(static_cast<float>(heads.width)); }

Value self_attention(const Scope& s, Value x, Value angles, const AttentionSpec& spec,
                     const AttentionNames& names) {
  const Heads& heads = spec.heads;
  Value qkv = names.qkv.size() == 1 ? linear(s / names.qkv[0], x, heads.total_width(), spec.qkv)
                                    : linear_group(s, x,
                                                   {{names.qkv.at(0), heads.query_width()},
                                                    {names.qkv.at(1), heads.key_value_width()},
                                                    {names.qkv.at(2), heads.key_value_width()}},
                                                   spec.qkv);
  if (spec.head_norm_epsilon)
    qkv = head_norm(s / "q_norm", s / "k_norm", qkv, heads, *spec.head_norm_epsilon);
  if (angles) qkv = rope(s, qkv, angles, heads);
  const Value attended = attention(s, qkv, {heads, spec.scale, spec.window}, spec.dropout);
  return linear(s / names.output, attended, s.graph[x].cols, spec.output);
}

}  // namespace lathe
