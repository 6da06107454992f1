#include <algorithm>

#include "backends/cpu/ops/delta_rule/chunk.h"
#include "backends/cpu/ops/kernels.h"

namespace lathe::cpu {
namespace {

void run_delta_head(const DeltaRuleOp& op, const Args<DeltaRuleOp>& t, int64_t sequence, int64_t head,
                    Context& c, int thread) {
  const DeltaHeads& heads = op.heads;
  const VectorKernels& simd = c.simd;
  const int64_t first = index_at(t.offsets, sequence), end = index_at(t.offsets, sequence + 1);
  if (first == end) return;
  const int64_t width = heads.value_width, column = head * width;
  BumpAllocator scratch(c, thread,
                        DeltaChunk::scratch_floats(heads) + 2 * kDeltaChunk * width + heads.state_size());
  DeltaChunk chunk(simd, heads, {t.qkv, t.gates, t.a_log, t.dt_bias}, scratch);
  const Tensor products = scratch.take(2 * kDeltaChunk, width);
  Tensor state = scratch.take(heads.key_width, width);
  if (t.state) state.data = t.state.row(index_at(t.slots, sequence)) + head * heads.state_size();
  const NormRow norm{false, op.epsilon, width, t.norm_weight.row(0)};

  bool has_state = t.state && index_at(t.positions, first) > 0;
  for (int64_t row = first; row < end; row += kDeltaChunk, has_state = true) {
    chunk.load_keys(head, row, end);
    const int64_t size = chunk.size, next = row + size;
    const Tensor v = chunk.part(t.qkv, heads.value_column(head), width),
                 z = chunk.part(t.gates, column, width), y = chunk.part(t.y, column, width);
    const Tensor next_qkv = t.qkv.row_range(next, std::min(kDeltaChunk, end - next));
    for (const Tensor& rows : {v, z, y}) chunk.prefetch(rows);
    if (t.outputs) chunk.prefetch(chunk.part(t.outputs, column, width));
    if (t.deltas) chunk.prefetch(chunk.part(t.deltas, column, width));
    chunk.prefetch(next_qkv.col_range(heads.key_column(head), heads.key_width));
    chunk.prefetch(next_qkv.col_range(heads.query_column(head), heads.key_width));
    chunk.load_scores();

    const Tensor o = products.row_range(0, size), deltas = products.row_range(size, size);
    if (has_state) chunk.multiply(chunk.queries_and_keys(), state, products.row_range(0, 2 * size));
    for (int64_t i = 0; i < size; ++i) {
      float* delta = deltas.row(i);
      if (has_state) {
        simd.scale(o.row(i), chunk.decay_from_state[i], width, o.row(i));
        simd.scale(delta, -chunk.decay_from_state[i], width, delta);
        simd.add(delta, v.row(i), width, delta);
      }
      simd.scale(has_state ? delta : v.row(i), chunk.beta[i], width, delta);
    }
    chunk.solve(deltas, false);
    chunk.multiply(chunk.square(chunk.scores[0]), deltas, o, has_state);

    for (int64_t i = 0; i < size; ++i) {
      if (t.outputs) std::copy_n(o.row(i), width, t.outputs.row(row + i) + column);
      if (t.deltas) std::copy_n(deltas.row(i), width, t.deltas.row(row + i) + column);
      simd.norm(norm, o.row(i), nullptr, o.row(i));
    }
    for (int64_t i = 0; i < size; ++i) simd.activate(Activation::silu, z.row(i), o.row(i), width, y.row(i));

    if (next == end && !t.state) break;
    for (int64_t i = 0; i < size; ++i) simd.scale(deltas.row(i), chunk.decay_to_end(i), width, deltas.row(i));
    if (has_state) simd.scale(state.row(0), chunk.total_decay(), state.size(), state.row(0));
    chunk.multiply(LeftOperand::transposed(chunk.keys()), deltas, state, has_state);
  }
}

}  // namespace

void run(const DeltaRuleOp& op, const Args<DeltaRuleOp>& t, Context& c) {
  const int64_t heads = op.heads.value;
  c.for_ranges((t.offsets.rows - 1) * heads, 1, [&](int64_t task, int64_t, int thread) {
    run_delta_head(op, t, task / heads, task % heads, c, thread);
  });
}

}  // namespace lathe::cpu
