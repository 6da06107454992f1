#include "models/layers/mlp.h"

namespace lathe {

Value mlp(const Scope& s, Value x, const MlpSpec& spec, const MlpNames& names) {
  const Value wide = spec.activation.gated && !names.gate.empty()
                         ? linear_group(s, x, {{names.gate, spec.width}, {names.up, spec.width}}, spec.up)
                         : linear(s / names.up, x, spec.width * (spec.activation.gated ? 2 : 1), spec.up);
  const Value activated = activation(s, wide, spec.activation);
  return linear(s / names.down, activated, s.graph[x].cols, spec.down);
}

}  // namespace lathe
