#pragma once

#include "backends/reference/matrix.h"
#include "lathe/error.h"
#include "ops/fp8.h"
#include "ops/operands.h"
#include "ops/ops.h"

namespace lathe::reference {

void run(const EmbeddingOp& op, const Args<EmbeddingOp>& t);
void run(const EmbeddingBackwardOp& op, const Args<EmbeddingBackwardOp>& t);
void run(const ScatterRowsOp& op, const Args<ScatterRowsOp>& t);
void run(const AddOp& op, const Args<AddOp>& t);
void run(const DropoutOp& op, const Args<DropoutOp>& t);
void run(const ScaleOp& op, const Args<ScaleOp>& t);
void run(const QueryScaleOp& op, const Args<QueryScaleOp>& t);
void run(const SoftCapOp& op, const Args<SoftCapOp>& t);
void run(const SigmoidGateOp& op, const Args<SigmoidGateOp>& t);
void run(const SigmoidGateBackwardOp& op, const Args<SigmoidGateBackwardOp>& t);
void run(const GatherColumnsOp& op, const Args<GatherColumnsOp>& t);
void run(const NormOp& op, const Args<NormOp>& t);
void run(const NormBackwardOp& op, const Args<NormBackwardOp>& t);
void run(const HeadNormOp& op, const Args<HeadNormOp>& t);
void run(const HeadNormBackwardOp& op, const Args<HeadNormBackwardOp>& t);
void run(const RopeTableOp& op, const Args<RopeTableOp>& t);
void run(const RopeOp& op, const Args<RopeOp>& t);
void run(const AttentionOp& op, const Args<AttentionOp>& t);
void run(const AttentionBackwardOp& op, const Args<AttentionBackwardOp>& t);
void run(const CachedAttentionOp& op, const Args<CachedAttentionOp>& t);
void run(const CausalConvOp& op, const Args<CausalConvOp>& t);
void run(const CausalConvBackwardOp& op, const Args<CausalConvBackwardOp>& t);
void run(const LstmOp& op, const Args<LstmOp>& t);
void run(const LstmBackwardOp& op, const Args<LstmBackwardOp>& t);
void run(const DeltaRuleOp& op, const Args<DeltaRuleOp>& t);
void run(const DeltaRuleBackwardOp& op, const Args<DeltaRuleBackwardOp>& t);
void run(const ActivationOp& op, const Args<ActivationOp>& t);
void run(const ActivationBackwardOp& op, const Args<ActivationBackwardOp>& t);
void run(const LinearOp& op, const Args<LinearOp>& t);
void run(const LinearBackwardOp& op, const Args<LinearBackwardOp>& t);
void run(const RouteOp& op, const Args<RouteOp>& t);
void run(const RouteBackwardOp& op, const Args<RouteBackwardOp>& t);
void run(const ExpertLoadOp& op, const Args<ExpertLoadOp>& t);
void run(const BalanceLossOp& op, const Args<BalanceLossOp>& t);
void run(const ExpertLinearOp& op, const Args<ExpertLinearOp>& t);
void run(const ExpertLinearBackwardOp& op, const Args<ExpertLinearBackwardOp>& t);
void run(const ClampedSwigluOp& op, const Args<ClampedSwigluOp>& t);
void run(const ClampedSwigluBackwardOp& op, const Args<ClampedSwigluBackwardOp>& t);
void run(const SinksBackwardOp& op, const Args<SinksBackwardOp>& t);
void run(const LinearCrossEntropyOp& op, const Args<LinearCrossEntropyOp>& t);
void run(const DistillationOp& op, const Args<DistillationOp>& t);
void run(const Fp8CastOp& op, const Args<Fp8CastOp>& t);
void run(const Fp8LinearOp& op, const Args<Fp8LinearOp>& t);
void run(const Fp8LinearBackwardOp& op, const Args<Fp8LinearBackwardOp>& t);
void run(const PrefixAttentionOp& op, const Args<PrefixAttentionOp>& t);
void run(const PrefixAttentionBackwardOp& op, const Args<PrefixAttentionBackwardOp>& t);
void run(const RescaleOp& op, const Args<RescaleOp>& t);
void run(const RescaleBackwardOp& op, const Args<RescaleBackwardOp>& t);
void run(const AccumulateOp& op, const Args<AccumulateOp>& t);
void run(const LogitStatsOp& op, const Args<LogitStatsOp>& t);
void run(const LogitLossOp& op, const Args<LogitLossOp>& t);
inline void run(const CollectiveOp&, const Args<CollectiveOp>&) { throw Error("collectives have no kernel"); }
inline void run(const SplitLossOp&, const Args<SplitLossOp>&) { throw Error("a split loss has no kernel"); }
void run(const SampleOp& op, const Args<SampleOp>& t);
void run(const SumOp& op, const Args<SumOp>& t);
inline void run(const BoundaryOp&, const Args<BoundaryOp>&) { throw Error("boundary ops have no kernel"); }
void run(const AdamWOp& op, const Args<AdamWOp>& t);
void run(const DeriveOp& op, const Args<DeriveOp>& t);
inline void run(const ShardOp&, const Args<ShardOp>&) { throw Error("shard ops have no kernel"); }

// The two halves of RescaleOp, for the loss to share. The second adds to t's gradients and returns dx.
Matrix rescaled(Matrix x, const Tensor& scale, const Tensor& bias);
Matrix rescale_backward(const Matrix& x, Matrix dy, const Args<RescaleBackwardOp>& t);

template <class Kind>
void run(const CastingOp<Kind>& op, const Args<CastingOp<Kind>>& t) {
  run(op.producer, t.producer);
  run(Fp8CastOp{}, {result_of<Kind, Tensor>(t.producer), t.y});
}

}  // namespace lathe::reference
