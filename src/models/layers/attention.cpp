#include "models/layers/attention.h"

#include <cmath>

namespace lathe {

float attention_scale(const Heads& heads) { return 1 / std::sqrt(static_cast<float>(heads.width)); }

Value norm_and_rotate(const Scope& s, Value qkv, Value angles, const AttentionSpec& spec,
                      const AttentionNames& names) {
  if (spec.head_norm_epsilon) {
    qkv = head_norm(
        s / names.query_norm, s / names.key_norm, qkv, spec.heads,
        {*spec.head_norm_epsilon, spec.head_norm_weight, spec.norms_across_heads, spec.norms_values});
  }
  if (angles) qkv = rope(s, qkv, angles, spec.heads);
  if (!spec.query_scale) return qkv;
  const Value scaled = s.graph.like(qkv);
  emit(s, *spec.query_scale, {qkv, s.graph.input(Input::positions), scaled});
  return scaled;
}

Value attend(const Scope& s, Value qkv, Value angles, const AttentionSpec& spec,
             const AttentionNames& names) {
  qkv = norm_and_rotate(s, qkv, angles, spec, names);
  const Value sinks = spec.sinks ? vector_parameter(s / "sinks", spec.heads.query, 0) : Value{};
  return attention(s, qkv, {spec.heads, spec.scale, spec.window}, spec.dropout, sinks);
}

Value self_attention(const Scope& s, Value x, Value angles, const AttentionSpec& spec,
                     const AttentionNames& names) {
  const Heads& heads = spec.heads;
  const Value qkv = names.qkv.size() == 1 ? linear(s / names.qkv[0], x, heads.total_width(), spec.qkv)
                                          : linear_group(s, x,
                                                         {{names.qkv.at(0), heads.query_width()},
                                                          {names.qkv.at(1), heads.key_value_width()},
                                                          {names.qkv.at(2), heads.key_value_width()}},
                                                         spec.qkv);
  const Value attended = attend(s, qkv, angles, spec, names);
  return linear(s / names.output, attended, s.graph[x].cols, spec.output);
}

}  // namespace lathe
