#include <algorithm>

#include "backends/cpu/ops/delta_rule/gradient.h"
#include "backends/cpu/ops/kernels.h"

namespace lathe::cpu {
namespace {

// The workspace: a set of states for each key head, and then the parameters' gradients, summed for each head
// of each sequence apart. In a set, a sequence's states may start at its first row / kDeltaChunk.
struct DeltaWorkspace {
  int64_t set_floats, states_floats;
  int64_t sum_rows, sum_cols;  // a row is [d_norm_weight | d_a_log | d_dt_bias]

  DeltaWorkspace(const DeltaHeads& heads, const Args<DeltaRuleBackwardOp>& t)
      : set_floats(ceil_div(t.qkv.rows, kDeltaChunk) * heads.state_size()),
        states_floats(heads.key * set_floats),
        sum_rows(t.d_a_log || t.d_dt_bias || t.d_norm_weight ? (t.offsets.rows - 1) * heads.value : 0),
        sum_cols(heads.value_width + 2) {}
};

}  // namespace

int64_t workspace(const DeltaRuleBackwardOp& op, const Args<DeltaRuleBackwardOp>& t, const VectorKernels&) {
  const DeltaWorkspace layout(op.forward.heads, t);
  return 4 * (layout.states_floats + layout.sum_rows * layout.sum_cols);
}

void run(const DeltaRuleBackwardOp& op, const Args<DeltaRuleBackwardOp>& t, Context& c) {
  const DeltaHeads& heads = op.forward.heads;
  const DeltaWorkspace layout(heads, t);
  const Tensor sums = Tensor::dense(c.workspace + layout.states_floats, layout.sum_rows, layout.sum_cols);
  std::fill_n(sums.row(0), sums.size(), 0.0f);
  c.for_ranges((t.offsets.rows - 1) * heads.key, 1, [&](int64_t task, int64_t, int thread) {
    const int64_t sequence = task / heads.key, key_head = task % heads.key;
    const int64_t first = index_at(t.offsets, sequence), end = index_at(t.offsets, sequence + 1);
    if (first == end) return;
    // If there is a set of states for each thread, reusing it keeps it in that thread's cache.
    float* states =
        c.workspace + (c.thread_count() <= heads.key
                           ? thread * layout.set_floats
                           : key_head * layout.set_floats + first / kDeltaChunk * heads.state_size());
    DeltaGradient gradient(op.forward, t, c.simd, {c, thread, DeltaGradient::scratch_floats(heads)}, first,
                           end, states);
    for (int64_t head = key_head * heads.group(); head < (key_head + 1) * heads.group(); ++head)
      gradient.run(head, sums.rows > 0 ? sums.row(sequence * heads.value + head) : nullptr);
  });
  for (int64_t i = 0; i < sums.rows; ++i) {
    const int64_t head = i % heads.value, width = heads.value_width;
    if (t.d_norm_weight) c.simd.add(t.d_norm_weight.row(0), sums.row(i), width, t.d_norm_weight.row(0));
    if (t.d_a_log) t.d_a_log.row(0)[head] += sums.row(i)[width];
    if (t.d_dt_bias) t.d_dt_bias.row(0)[head] += sums.row(i)[width + 1];
  }
}

}  // namespace lathe::cpu
