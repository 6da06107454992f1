#pragma once

#include "backends/cpu/context.h"
#include "lathe/error.h"
#include "ops/fp8.h"
#include "ops/operands.h"
#include "ops/ops.h"

namespace lathe::cpu {

// Runs an op of any kind.
void launch(Context& c, const Op& op, std::span<const Tensor> operands, void* workspace);

void run(const EmbeddingOp& op, const Args<EmbeddingOp>& t, Context& c);
void run(const EmbeddingBackwardOp& op, const Args<EmbeddingBackwardOp>& t, Context& c);
void run(const ScatterRowsOp& op, const Args<ScatterRowsOp>& t, Context& c);
void run(const AddOp& op, const Args<AddOp>& t, Context& c);
void run(const DropoutOp& op, const Args<DropoutOp>& t, Context& c);
void run(const ScaleOp& op, const Args<ScaleOp>& t, Context& c);
void run(const QueryScaleOp& op, const Args<QueryScaleOp>& t, Context& c);
void run(const SoftCapOp& op, const Args<SoftCapOp>& t, Context& c);
void run(const SigmoidGateOp& op, const Args<SigmoidGateOp>& t, Context& c);
void run(const SigmoidGateBackwardOp& op, const Args<SigmoidGateBackwardOp>& t, Context& c);
void run(const GatherColumnsOp& op, const Args<GatherColumnsOp>& t, Context& c);
void run(const NormOp& op, const Args<NormOp>& t, Context& c);
void run(const NormBackwardOp& op, const Args<NormBackwardOp>& t, Context& c);
void run(const HeadNormOp& op, const Args<HeadNormOp>& t, Context& c);
void run(const HeadNormBackwardOp& op, const Args<HeadNormBackwardOp>& t, Context& c);
void run(const RopeTableOp& op, const Args<RopeTableOp>& t, Context& c);
void run(const RopeOp& op, const Args<RopeOp>& t, Context& c);
void run(const AttentionOp& op, const Args<AttentionOp>& t, Context& c);
void run(const AttentionBackwardOp& op, const Args<AttentionBackwardOp>& t, Context& c);
void run(const CachedAttentionOp& op, const Args<CachedAttentionOp>& t, Context& c);
void run(const CausalConvOp& op, const Args<CausalConvOp>& t, Context& c);
void run(const CausalConvBackwardOp& op, const Args<CausalConvBackwardOp>& t, Context& c);
void run(const LstmOp& op, const Args<LstmOp>& t, Context& c);
void run(const LstmBackwardOp& op, const Args<LstmBackwardOp>& t, Context& c);
void run(const DeltaRuleOp& op, const Args<DeltaRuleOp>& t, Context& c);
void run(const DeltaRuleBackwardOp& op, const Args<DeltaRuleBackwardOp>& t, Context& c);
void run(const ActivationOp& op, const Args<ActivationOp>& t, Context& c);
void run(const ActivationBackwardOp& op, const Args<ActivationBackwardOp>& t, Context& c);
void run(const LinearOp& op, const Args<LinearOp>& t, Context& c);
void run(const LinearBackwardOp& op, const Args<LinearBackwardOp>& t, Context& c);
void run(const RouteOp& op, const Args<RouteOp>& t, Context& c);
void run(const RouteBackwardOp& op, const Args<RouteBackwardOp>& t, Context& c);
void run(const ExpertLoadOp& op, const Args<ExpertLoadOp>& t, Context& c);
void run(const BalanceLossOp& op, const Args<BalanceLossOp>& t, Context& c);
void run(const ExpertLinearOp& op, const Args<ExpertLinearOp>& t, Context& c);
void run(const ExpertLinearBackwardOp& op, const Args<ExpertLinearBackwardOp>& t, Context& c);
void run(const ClampedSwigluOp& op, const Args<ClampedSwigluOp>& t, Context& c);
void run(const ClampedSwigluBackwardOp& op, const Args<ClampedSwigluBackwardOp>& t, Context& c);
void run(const SinksBackwardOp& op, const Args<SinksBackwardOp>& t, Context& c);
void run(const LinearCrossEntropyOp& op, const Args<LinearCrossEntropyOp>& t, Context& c);
void run(const DistillationOp& op, const Args<DistillationOp>& t, Context& c);
void run(const Fp8CastOp& op, const Args<Fp8CastOp>& t, Context& c);
void run(const Fp8LinearOp& op, const Args<Fp8LinearOp>& t, Context& c);
void run(const Fp8LinearBackwardOp& op, const Args<Fp8LinearBackwardOp>& t, Context& c);
void run(const PrefixAttentionOp& op, const Args<PrefixAttentionOp>& t, Context& c);
void run(const PrefixAttentionBackwardOp& op, const Args<PrefixAttentionBackwardOp>& t, Context& c);
void run(const RescaleOp& op, const Args<RescaleOp>& t, Context& c);
void run(const RescaleBackwardOp& op, const Args<RescaleBackwardOp>& t, Context& c);
void run(const AccumulateOp& op, const Args<AccumulateOp>& t, Context& c);
void run(const LogitStatsOp& op, const Args<LogitStatsOp>& t, Context& c);
void run(const LogitLossOp& op, const Args<LogitLossOp>& t, Context& c);
inline void run(const CollectiveOp&, const Args<CollectiveOp>&, Context&) {
  throw Error("collectives have no kernel");
}
inline void run(const SplitLossOp&, const Args<SplitLossOp>&, Context&) {
  throw Error("a split loss has no kernel");
}
void run(const SampleOp& op, const Args<SampleOp>& t, Context& c);
void run(const SumOp& op, const Args<SumOp>& t, Context& c);
inline void run(const BoundaryOp&, const Args<BoundaryOp>&, Context&) {
  throw Error("boundary ops have no kernel");
}
void run(const AdamWOp& op, const Args<AdamWOp>& t, Context& c);
void run(const DeriveOp& op, const Args<DeriveOp>& t, Context& c);
inline void run(const ShardOp&, const Args<ShardOp>&, Context&) { throw Error("shard ops have no kernel"); }

template <class Kind>
void run(const CastingOp<Kind>& op, const Args<CastingOp<Kind>>& t, Context& c) {
  run(op.producer, t.producer, c);
  run(Fp8CastOp{}, {result_of<Kind, Tensor>(t.producer), t.y}, c);
}

// The op's parallel loops, none of them empty. Making them reads only its indices. `op` must outlive
// them. A decoding step gives the last one its `finish`.
std::vector<Stage> stages(const CachedAttentionOp& op, const Args<CachedAttentionOp>& t, Context& c);

// Workspace in bytes. Most ops need none.
template <class Kind>
int64_t workspace(const Kind&, const Args<Kind>&, const VectorKernels&) {
  return 0;
}
int64_t workspace(const NormBackwardOp& op, const Args<NormBackwardOp>& t, const VectorKernels& simd);
int64_t workspace(const HeadNormBackwardOp& op, const Args<HeadNormBackwardOp>& t, const VectorKernels& simd);
int64_t workspace(const AttentionOp& op, const Args<AttentionOp>& t, const VectorKernels& simd);
int64_t workspace(const AttentionBackwardOp& op, const Args<AttentionBackwardOp>& t,
                  const VectorKernels& simd);
int64_t workspace(const CausalConvBackwardOp& op, const Args<CausalConvBackwardOp>& t,
                  const VectorKernels& simd);
int64_t workspace(const LstmOp& op, const Args<LstmOp>& t, const VectorKernels& simd);
int64_t workspace(const LstmBackwardOp& op, const Args<LstmBackwardOp>& t, const VectorKernels& simd);
int64_t workspace(const DeltaRuleBackwardOp& op, const Args<DeltaRuleBackwardOp>& t,
                  const VectorKernels& simd);
int64_t workspace(const LinearOp& op, const Args<LinearOp>& t, const VectorKernels& simd);
int64_t workspace(const LinearBackwardOp& op, const Args<LinearBackwardOp>& t, const VectorKernels& simd);
int64_t workspace(const ExpertLinearOp& op, const Args<ExpertLinearOp>& t, const VectorKernels& simd);
int64_t workspace(const ExpertLinearBackwardOp& op, const Args<ExpertLinearBackwardOp>& t,
                  const VectorKernels& simd);
int64_t workspace(const DistillationOp& op, const Args<DistillationOp>& t, const VectorKernels& simd);
int64_t workspace(const LinearCrossEntropyOp& op, const Args<LinearCrossEntropyOp>& t,
                  const VectorKernels& simd);
int64_t workspace(const PrefixAttentionBackwardOp& op, const Args<PrefixAttentionBackwardOp>& t,
                  const VectorKernels& simd);
int64_t workspace(const RescaleBackwardOp& op, const Args<RescaleBackwardOp>& t, const VectorKernels& simd);
int64_t workspace(const Fp8LinearOp& op, const Args<Fp8LinearOp>& t, const VectorKernels& simd);
int64_t workspace(const Fp8LinearBackwardOp& op, const Args<Fp8LinearBackwardOp>& t,
                  const VectorKernels& simd);

template <class Kind>
int64_t workspace(const CastingOp<Kind>& op, const Args<CastingOp<Kind>>& t, const VectorKernels& simd) {
  return workspace(op.producer, t.producer, simd);
}

}  // namespace lathe::cpu
