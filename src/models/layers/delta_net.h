#pragma once

#include "models/description.h"

namespace lathe {

// Qwen3.5's linear attention: projections, a short causal convolution, the gated delta rule and a projection
// back. x: [tokens, width].
Value gated_delta_net(const Scope& s, Value x, const DeltaNetSpec& spec);

}  // namespace lathe
