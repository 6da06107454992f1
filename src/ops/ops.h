#pragma once

#include <string_view>
#include <variant>

#include "ops/adapter.h"
#include "ops/attention.h"
#include "ops/casts.h"
#include "ops/elementwise.h"
#include "ops/linear.h"
#include "ops/lstm.h"
#include "ops/norm.h"
#include "ops/parameters.h"
#include "ops/sample.h"

// Every op has its attributes, its operands, and how it treats each of them. In kAccess, one letter each:
//   r  read      w  written      u  updated in place (state, such as gradient accumulators)
//   o  read, and the op's first written operand may lie over it
// Operands hold graph values while compiling and tensors while running. Those marked "optional" may be
// absent. Indices are i32. Gains, biases, accumulators and whatever is marked f32 are f32 in every precision.
namespace lathe {

using Op =
    std::variant<EmbeddingOp, EmbeddingBackwardOp, ScatterRowsOp, AddOp, DropoutOp, NormOp, NormBackwardOp,
                 HeadNormOp, HeadNormBackwardOp, RopeTableOp, RopeOp, AttentionOp, AttentionBackwardOp,
                 CachedAttentionOp, ActivationOp, ActivationBackwardOp, LinearOp, LinearBackwardOp,
                 LinearCrossEntropyOp, Fp8CastOp, CastingOp<NormOp>, CastingOp<NormBackwardOp>,
                 CastingOp<RopeOp>, CastingOp<ActivationOp>, CastingOp<ActivationBackwardOp>, Fp8LinearOp,
                 Fp8LinearBackwardOp, SampleOp, SumOp, AdamWOp, DeriveOp, ShardOp, LstmOp, LstmBackwardOp,
                 PrefixAttentionOp, PrefixAttentionBackwardOp, RescaleOp, RescaleBackwardOp, AccumulateOp>;

std::string_view name_of(const Op& op);
std::string_view access_of(const Op& op);

}  // namespace lathe
