#pragma once

#include "backends/cuda/runtime/context.h"
#include "lathe/error.h"
#include "ops/operands.h"
#include "ops/ops.h"

namespace lathe::cuda {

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
void run(const CastingOp<NormOp>& op, const Args<CastingOp<NormOp>>& t, Context& c);
void run(const CastingOp<NormBackwardOp>& op, const Args<CastingOp<NormBackwardOp>>& t, Context& c);
void run(const CastingOp<RopeOp>& op, const Args<CastingOp<RopeOp>>& t, Context& c);
void run(const CastingOp<ActivationOp>& op, const Args<CastingOp<ActivationOp>>& t, Context& c);
void run(const CastingOp<ActivationBackwardOp>& op, const Args<CastingOp<ActivationBackwardOp>>& t,
         Context& c);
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

// Workspace in bytes. Most ops need none.
template <class Kind>
int64_t workspace(const Kind&, const Args<Kind>&, const Context&) {
  return 0;
}
int64_t workspace(const NormBackwardOp& op, const Args<NormBackwardOp>& t, const Context& c);
int64_t workspace(const HeadNormBackwardOp& op, const Args<HeadNormBackwardOp>& t, const Context& c);
int64_t workspace(const AttentionOp& op, const Args<AttentionOp>& t, const Context& c);
int64_t workspace(const AttentionBackwardOp& op, const Args<AttentionBackwardOp>& t, const Context& c);
int64_t workspace(const CausalConvBackwardOp& op, const Args<CausalConvBackwardOp>& t, const Context& c);
int64_t workspace(const LstmOp& op, const Args<LstmOp>& t, const Context& c);
int64_t workspace(const LstmBackwardOp& op, const Args<LstmBackwardOp>& t, const Context& c);
int64_t workspace(const DeltaRuleOp& op, const Args<DeltaRuleOp>& t, const Context& c);
int64_t workspace(const DeltaRuleBackwardOp& op, const Args<DeltaRuleBackwardOp>& t, const Context& c);
int64_t workspace(const LinearOp& op, const Args<LinearOp>& t, const Context& c);
int64_t workspace(const LinearBackwardOp& op, const Args<LinearBackwardOp>& t, const Context& c);
int64_t workspace(const ExpertLinearOp& op, const Args<ExpertLinearOp>& t, const Context& c);
int64_t workspace(const ExpertLinearBackwardOp& op, const Args<ExpertLinearBackwardOp>& t, const Context& c);
int64_t workspace(const DistillationOp& op, const Args<DistillationOp>& t, const Context& c);
int64_t workspace(const LinearCrossEntropyOp& op, const Args<LinearCrossEntropyOp>& t, const Context& c);
int64_t workspace(const PrefixAttentionBackwardOp& op, const Args<PrefixAttentionBackwardOp>& t,
                  const Context& c);
int64_t workspace(const RescaleBackwardOp& op, const Args<RescaleBackwardOp>& t, const Context& c);
int64_t workspace(const Fp8LinearOp& op, const Args<Fp8LinearOp>& t, const Context& c);
int64_t workspace(const Fp8LinearBackwardOp& op, const Args<Fp8LinearBackwardOp>& t, const Context& c);
int64_t workspace(const CastingOp<NormOp>& op, const Args<CastingOp<NormOp>>& t, const Context& c);
int64_t workspace(const CastingOp<NormBackwardOp>& op, const Args<CastingOp<NormBackwardOp>>& t,
                  const Context& c);

// The second half of CachedAttentionOp, for when the new keys and values are in the cache already.
void paged_attention(const AttentionOp& op, const Args<CachedAttentionOp>& t, Context& c);

// CachedAttentionOp with is_int8.
void int8_cached_attention(const CachedAttentionOp& op, const Args<CachedAttentionOp>& t, Context& c);

// RescaleBackwardOp with a workspace of the caller's. x may be f32 where dy is not.
void rescale_backward(const Args<RescaleBackwardOp>& t, void* workspace, Context& c);

// Copies between any two floating-point types. It does nothing if both are the same memory.
void copy_matrix(const Tensor& from, const Tensor& to, Context& c);

// Sums over rows go through partial sums, added in a fixed order, so they are deterministic.
enum class Write : uint8_t { replace, add };
// partials: f32 [any, to.size()].
void sum_partials(const Tensor& partials, const Tensor& to, Write write, Context& c);
// to [1, x.cols] += the sum of x's rows. partials: f32 [row_sum_parts(), x.cols].
void add_row_sum(const Tensor& x, const Tensor& partials, const Tensor& to, Context& c);
int64_t row_sum_parts(int64_t rows);

// The architecture that the kernels for this GPU were compiled for, or 0 if the program holds none.
int compiled_architecture();
// All that the build compiled for. Unlike compiled_architecture(), it loads no kernel.
std::vector<int> built_architectures();

}  // namespace lathe::cuda
