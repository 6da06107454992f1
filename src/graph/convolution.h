#pragma once

#include "graph/builder.h"
#include "ops/nn/convolution.h"

namespace lathe {

// A torch.nn.Conv1d with a group for each channel, whose weight checkpoints hold as [channels, 1, taps].
Value causal_conv(const Scope& s, Value x, const CausalConvOp& op, bool bias, float init_std);

}  // namespace lathe
