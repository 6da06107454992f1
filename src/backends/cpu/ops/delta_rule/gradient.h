#pragma once

#include "backends/cpu/ops/delta_rule/chunk.h"

namespace lathe::cpu {

// The backward pass over one sequence. For each head, it rebuilds the states between chunks from the saved
// deltas, and then goes back over the chunks. chunk.h has the formulas that it differentiates.
class DeltaGradient {
 public:
  // `states` has room for one state before each chunk of rows [first, end) but the first.
  DeltaGradient(const DeltaRuleOp& op, const Args<DeltaRuleBackwardOp>& t, const VectorKernels& simd,
                BumpAllocator scratch, int64_t first, int64_t end, float* states)
      : t_(t),
        heads_(op.heads),
        simd_(simd),
        norm_{false, op.epsilon, heads_.value_width, t.norm_weight.row(0)},
        first_(first),
        end_(end),
        states_(states),
        chunk_(simd, heads_, {t.qkv, t.gates, t.a_log, t.dt_bias}, scratch),
        d_state_(scratch.take(heads_.key_width, heads_.value_width)),
        transposed_d_state_(scratch.take(heads_.value_width, heads_.key_width)),
        deltas_(scratch.take(kDeltaChunk, heads_.value_width)),
        transposed_deltas_(scratch.take(heads_.value_width, kDeltaChunk)),
        d_values_(scratch.take(2 * kDeltaChunk, heads_.value_width)),
        d_qk_(scratch.take(2 * kDeltaChunk, heads_.key_width)) {}

  static int64_t scratch_floats(const DeltaHeads& heads) {
    return DeltaChunk::scratch_floats(heads) + 2 * heads.state_size() +
           kDeltaChunk * (4 * heads.value_width + 2 * heads.key_width);
  }

  // The heads of a group must come in order, because they add to one query's and key's gradient.
  // It adds to `sums`, which is null or [d_norm_weight | d_a_log | d_dt_bias].
  void run(int64_t head, float* sums);

 private:
  Tensor values_of(const Tensor& all) const { return chunk_.part(all, head_ * norm_.width, norm_.width); }
  Tensor transposed_state_before(int64_t row) const {
    return Tensor::dense(states_ + ((row - first_) / kDeltaChunk - 1) * heads_.state_size(),
                         heads_.value_width, heads_.key_width);
  }
  Tensor d_outputs() const { return d_values_.row_range(0, chunk_.size); }
  Tensor d_deltas() const { return d_values_.row_range(chunk_.size, chunk_.size); }

  // Leaves in deltas_ what the chunk writes to the next state.
  Tensor decayed_deltas();
  void rebuild_state_after(int64_t row);
  // What this chunk writes, and then what the one before it reads.
  void prefetch(int64_t row);
  void through_gated_norm();
  // Gives the gradients of v and b. Leaves -dv in d_deltas(), because S^T k is subtracted from v.
  void through_deltas(bool has_next);
  // Token m's log decay is a term of log D[i, j] for j < m <= i. Summing only those pairs avoids a difference
  // of running sums, whose rounding would swamp the small gradient of a strong decay.
  void through_scores();
  // Gives the gradients of the normalised q and k, and moves d_state_ to before the chunk.
  void through_states(int64_t row, bool has_next);
  // Overwrites the chunk's queries and keys.
  void through_l2_norms(int64_t row);
  void through_decays(int64_t row);

  const Args<DeltaRuleBackwardOp>& t_;
  const DeltaHeads& heads_;
  const VectorKernels& simd_;
  const NormRow norm_;
  const int64_t first_, end_;
  float* const states_;
  int64_t head_ = 0;
  float* sums_ = nullptr;  // of this head

  DeltaChunk chunk_;
  const Tensor d_state_, transposed_d_state_, deltas_, transposed_deltas_;
  const Tensor d_values_, d_qk_;  // each has the queries' rows and then the keys'
  alignas(64) float d_dots_[2 * kDeltaChunk][kDeltaChunk];
  alignas(64) float d_decays_from_[kDeltaChunk];  // of log D[i, j], summed over the rows i seen so far
  float d_log_decay_[kDeltaChunk];
};

}  // namespace lathe::cpu
