#pragma once

#include <type_traits>

#include "ops/boundary.h"
#include "ops/casts.h"
#include "ops/experts/clamped_swiglu.h"
#include "ops/experts/expert_linear.h"
#include "ops/experts/route.h"
#include "ops/nn/activation.h"
#include "ops/nn/add.h"
#include "ops/nn/attention.h"
#include "ops/nn/convolution.h"
#include "ops/nn/cross_entropy.h"
#include "ops/nn/delta_rule.h"
#include "ops/nn/distillation.h"
#include "ops/nn/dropout.h"
#include "ops/nn/embedding.h"
#include "ops/nn/gather_columns.h"
#include "ops/nn/head_norm.h"
#include "ops/nn/linear.h"
#include "ops/nn/lstm.h"
#include "ops/nn/norm.h"
#include "ops/nn/prefix_attention.h"
#include "ops/nn/rescale.h"
#include "ops/nn/rope.h"
#include "ops/nn/scale.h"
#include "ops/nn/sigmoid_gate.h"
#include "ops/op.h"
#include "ops/parallel/collective.h"
#include "ops/parallel/split_loss.h"
#include "ops/parameters/adamw.h"
#include "ops/parameters/derive.h"
#include "ops/parameters/shard.h"
#include "ops/parameters/sum.h"
#include "ops/sample.h"

// Every op, for the backends and for the passes that have a rule for each.
namespace lathe {

template <class... Kinds>
struct OpList {
  template <class Kind>
  static constexpr bool kHas = (std::is_same_v<Kind, Kinds> || ...);
};

// Each backend must have a kernel for each of these, or it does not build.
using AllOps =
    OpList<ScaleOp, QueryScaleOp, SoftCapOp, SigmoidGateOp, SigmoidGateBackwardOp, GatherColumnsOp,  //
           CollectiveOp, SplitLossOp, LogitStatsOp, LogitLossOp,                                     //
           DeltaRuleOp, DeltaRuleBackwardOp,                                                         //
           EmbeddingOp, EmbeddingBackwardOp, ScatterRowsOp, AddOp, DropoutOp, NormOp, NormBackwardOp,
           HeadNormOp, HeadNormBackwardOp, RopeTableOp, RopeOp, AttentionOp, AttentionBackwardOp,
           CachedAttentionOp, CausalConvOp, CausalConvBackwardOp, ActivationOp, ActivationBackwardOp,
           LinearOp, LinearBackwardOp, LinearCrossEntropyOp, Fp8CastOp, CastingOp<NormOp>,
           CastingOp<NormBackwardOp>, CastingOp<RopeOp>, CastingOp<ActivationOp>,
           CastingOp<ActivationBackwardOp>, Fp8LinearOp, Fp8LinearBackwardOp, SampleOp, SumOp, AdamWOp,
           DeriveOp, ShardOp, LstmOp, LstmBackwardOp, PrefixAttentionOp, PrefixAttentionBackwardOp, RescaleOp,
           RescaleBackwardOp, RouteOp, RouteBackwardOp, ExpertLoadOp, BalanceLossOp, ExpertLinearOp,
           ExpertLinearBackwardOp, ClampedSwigluOp, ClampedSwigluBackwardOp, SinksBackwardOp, AccumulateOp,
           BoundaryOp, DistillationOp>;

template <class Kind, class Result, class Function>
Result call_as(const Function& function, const Op& op) {
  return function(op.as<Kind>());
}

template <class Function, class... Kinds>
auto dispatch(const Function& function, const Op& op, OpList<Kinds...>) {
  using Result = std::common_type_t<decltype(function(std::declval<const Kinds&>()))...>;
  static constexpr const OpType* kTypes[] = {&kOpType<Kinds>...};
  static constexpr Result (*kCalls[])(const Function&, const Op&) = {&call_as<Kinds, Result, Function>...};
  for (size_t i = 0; i < sizeof...(Kinds); ++i) {
    if (kTypes[i] == op.type()) return kCalls[i](function, op);
  }
  op.fail_kind("of a kind that AllOps lists");
}

// Calls `function` with the op's own struct.
template <class Function>
auto dispatch(const Function& function, const Op& op) {
  return dispatch(function, op, AllOps{});
}

}  // namespace lathe
