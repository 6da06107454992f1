#include "models/layers/delta_net.h"

#include "graph/convolution.h"

namespace lathe {
Value gated_delta_net(const Scope& s, Value x, const DeltaNetSpec& spec) {
  const DeltaHeads& heads = spec.heads;
  DeltaRuleOp::Operands<Value> t;
  t.qkv = linear(s / "in_proj_qkv", x, heads.qkv_width(), spec.input);
  t.qkv = causal_conv(s / "conv1d", t.qkv, {.channels = heads.qkv_width(), .taps = spec.taps, .silu = true},
                      /*bias=*/false, spec.input.init_std);
  t.gates = linear_group(
      s, x, {{"in_proj_z", heads.values_width()}, {"in_proj_b", heads.value}, {"in_proj_a", heads.value}},
      spec.input);
  // New heads forget over anything from a few tokens to over a thousand: exp(A_log) lies between 1/16 and 16,
  // and softplus(dt_bias) is 0.01.
  t.a_log = vector_parameter(s / "A_log", heads.value, 0);
  s.graph.parameters[s.graph[t.a_log].index].initial = {Initial::Kind::uniform, 2.77f};
  t.dt_bias = vector_parameter(s / "dt_bias", heads.value, -4.6f);
  t.norm_weight = vector_parameter(s / "norm.weight", heads.value_width, 1);
  t.offsets = s.graph.input(Input::offsets);
  t.y = s.graph.temporary(heads.values_width());
  emit(s, DeltaRuleOp{heads, spec.epsilon}, t);
  return linear(s / "out_proj", t.y, s.graph[x].cols, spec.output);
}

}  // namespace lathe
