// For each head of a sequence, one pass rebuilds the states between chunks from the saved deltas, and a
// second goes back over the chunks. chunk.h has the formulas that it differentiates.
#include <algorithm>
#include <numeric>

#include "backends/cpu/ops/delta_rule/chunk.h"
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
  void run(int64_t head, float* sums) {
    head_ = head;
    sums_ = sums;
    const int64_t last = first_ + (end_ - first_ - 1) / kDeltaChunk * kDeltaChunk;
    for (int64_t row = first_; row < last; row += kDeltaChunk) rebuild_state_after(row);
    for (int64_t row = last; row >= first_; row -= kDeltaChunk) {
      chunk_.load_keys(head_, row, end_);
      prefetch(row);
      chunk_.load_scores();
      through_gated_norm();
      through_deltas(row < last);
      through_scores();
      through_states(row, row < last);
      through_l2_norms(row);
      through_decays(row);
    }
  }

 private:
  Tensor values_of(const Tensor& all) const { return chunk_.part(all, head_ * norm_.width, norm_.width); }
  Tensor transposed_state_before(int64_t row) const {
    return Tensor::dense(states_ + ((row - first_) / kDeltaChunk - 1) * heads_.state_size(),
                         heads_.value_width, heads_.key_width);
  }
  Tensor d_outputs() const { return d_values_.row_range(0, chunk_.size); }
  Tensor d_deltas() const { return d_values_.row_range(chunk_.size, chunk_.size); }

  // Leaves in deltas_ what the chunk writes to the next state.
  Tensor decayed_deltas() {
    const Tensor saved = values_of(t_.deltas);
    for (int64_t i = 0; i < saved.rows; ++i)
      simd_.scale(saved.row(i), chunk_.decay_to_end(i), saved.cols, deltas_.row(i));
    return deltas_.row_range(0, saved.rows);
  }

  void rebuild_state_after(int64_t row) {
    chunk_.load_keys(head_, row, end_);
    const int64_t next = row + kDeltaChunk, rows = std::min(kDeltaChunk, end_ - next);
    chunk_.prefetch(t_.qkv.row_range(next, rows).col_range(heads_.key_column(head_), heads_.key_width));
    chunk_.prefetch(t_.deltas.row_range(next, rows).col_range(head_ * norm_.width, norm_.width));
    const Tensor state = transposed_state_before(next);
    if (row > first_)
      simd_.scale(transposed_state_before(row).row(0), chunk_.total_decay(), state.size(), state.row(0));
    chunk_.multiply(LeftOperand::transposed(decayed_deltas()), chunk_.keys(), state, row > first_);
  }

  // What this chunk writes, and then what the one before it reads.
  void prefetch(int64_t row) {
    chunk_.prefetch(values_of(t_.d_gates));
    chunk_.prefetch(chunk_.part(t_.d_qkv, heads_.value_column(head_), norm_.width));
    for (const int64_t column : {heads_.query_column(head_), heads_.key_column(head_)})
      chunk_.prefetch(chunk_.part(t_.d_qkv, column, heads_.key_width));
    if (row == first_) return;
    for (const int64_t column : {heads_.query_column(head_), heads_.key_column(head_)})
      chunk_.prefetch(t_.qkv.row_range(row - kDeltaChunk, kDeltaChunk).col_range(column, heads_.key_width));
    for (const Tensor& all : {t_.outputs, t_.gates, t_.dy, t_.deltas})
      chunk_.prefetch(
          all.row_range(row - kDeltaChunk, kDeltaChunk).col_range(head_ * norm_.width, norm_.width));
  }

  void through_gated_norm() {
    const Tensor o = values_of(t_.outputs), z = values_of(t_.gates), dy = values_of(t_.dy),
                 dz = values_of(t_.d_gates);
    for (int64_t i = 0; i < o.rows; ++i) simd_.norm(norm_, o.row(i), nullptr, deltas_.row(i));
    for (int64_t i = 0; i < o.rows; ++i) {
      simd_.activate_backward(Activation::silu, z.row(i), deltas_.row(i), dy.row(i), o.cols, dz.row(i),
                              d_values_.row(i));
    }
    for (int64_t i = 0; i < o.rows; ++i)
      simd_.norm_backward(norm_, o.row(i), d_values_.row(i), nullptr, d_values_.row(i), sums_, nullptr);
  }

  // Gives the gradients of v and b. Leaves -dv in d_deltas(), because S^T k is subtracted from v.
  void through_deltas(bool has_next) {
    const Tensor d = d_deltas(), deltas = values_of(t_.deltas);
    const Tensor dv = chunk_.part(t_.d_qkv, heads_.value_column(head_), d.cols),
                 db = chunk_.part(t_.d_gates, heads_.b_column(head_), 1);
    std::fill_n(d_decays_from_, kDeltaChunk, 0.0f);
    if (has_next) {
      chunk_.multiply(chunk_.keys(), d_state_, d);
      for (int64_t i = 0; i < d.rows; ++i) simd_.scale(d.row(i), chunk_.decay_to_end(i), d.cols, d.row(i));
      for (int64_t i = 0; i < d.rows; ++i) d_decays_from_[i] = simd_.dot(d.row(i), deltas.row(i), d.cols);
    }
    chunk_.multiply(LeftOperand::transposed(chunk_.square(chunk_.scores[0])), d_outputs(), d, has_next);
    chunk_.solve(d, true);
    for (int64_t i = 0; i < d.rows; ++i) {
      *db.row(i) = (1 - chunk_.beta[i]) * simd_.dot(d.row(i), deltas.row(i), d.cols);
      simd_.scale(d.row(i), chunk_.beta[i], d.cols, dv.row(i));
      simd_.scale(d.row(i), -chunk_.beta[i], d.cols, d.row(i));
    }
  }

  // Token m's log decay is a term of log D[i, j] for j < m <= i. Summing only those pairs avoids a difference
  // of running sums, whose rounding would swamp the small gradient of a strong decay.
  void through_scores() {
    const int64_t size = chunk_.size;
    chunk_.transpose(values_of(t_.deltas), transposed_deltas_);
    if (size < kDeltaChunk) std::fill_n(d_dots_[0], 2 * size * kDeltaChunk, 0.0f);
    chunk_.multiply(d_values_, transposed_deltas_, {d_dots_, 2 * size, size, kDeltaChunk});
    for (int64_t i = size - 1; i >= 0; --i) {
      d_dots_[size + i][i] = 0;
      for (const int64_t row : {i, size + i}) {
        for (int64_t j = 0; j < kDeltaChunk; ++j) {
          d_dots_[row][j] *= chunk_.decays[i][j];
          d_decays_from_[j] += d_dots_[row][j] * chunk_.dots[row][j];
        }
      }
      d_log_decay_[i] = std::accumulate(d_decays_from_, d_decays_from_ + i, 0.0f);
    }
  }

  // Gives the gradients of the normalised q and k, and moves d_state_ to before the chunk.
  void through_states(int64_t row, bool has_next) {
    const int64_t size = chunk_.size;
    const bool has_state = row > first_;
    const Tensor qk = chunk_.queries_and_keys(), d_qk = d_qk_.row_range(0, 2 * size),
                 dk = d_qk.row_range(size, size), d_dots{d_dots_, 2 * size, size, kDeltaChunk};
    if (has_next) chunk_.transpose(d_state_, transposed_d_state_);
    if (has_state) {
      const Tensor state = transposed_state_before(row), d_products = d_values_.row_range(0, 2 * size);
      for (int64_t i = 0; i < 2 * size; ++i)
        simd_.scale(d_products.row(i), chunk_.decay_from_state[i % size], d_products.cols, d_products.row(i));
      chunk_.multiply(d_products, state, d_qk);
      float d_decay = 0;  // of the decays from the state to token i and beyond
      if (has_next) {
        for (int64_t j = 0; j < state.rows; ++j)
          d_decay += simd_.dot(state.row(j), transposed_d_state_.row(j), state.cols);
        d_decay *= chunk_.total_decay();
        simd_.scale(d_state_.row(0), chunk_.total_decay(), d_state_.size(), d_state_.row(0));
      }
      for (int64_t i = size - 1; i >= 0; --i) {
        d_decay +=
            simd_.dot(qk.row(i), d_qk.row(i), qk.cols) + simd_.dot(qk.row(size + i), dk.row(i), qk.cols);
        d_log_decay_[i] += d_decay;
      }
      chunk_.multiply(LeftOperand::transposed(qk), d_products, d_state_, has_next);
    }
    chunk_.multiply(d_dots, chunk_.keys(), d_qk, has_state);
    chunk_.multiply(LeftOperand::transposed(d_dots), qk, dk, true);
    if (has_next) chunk_.multiply(decayed_deltas(), transposed_d_state_, dk, true);
  }

  // Overwrites the chunk's queries and keys.
  void through_l2_norms(int64_t row) {
    const int64_t size = chunk_.size, width = heads_.key_width;
    const Tensor qk = chunk_.queries_and_keys();
    float along[2 * kDeltaChunk];
    for (int64_t i = 0; i < 2 * size; ++i) along[i] = simd_.dot(qk.row(i), d_qk_.row(i), width);
    for (int64_t i = 0; i < 2 * size; ++i) {
      float *x = qk.row(i), *to = i < size ? t_.d_qkv.row(row + i) + heads_.query_column(head_)
                                           : t_.d_qkv.row(row + i - size) + heads_.key_column(head_);
      simd_.scale(x, -along[i] * static_cast<float>(i < size ? width : 1), width, x);
      simd_.add(x, d_qk_.row(i), width, x);
      const bool adds = head_ % heads_.group() > 0;
      simd_.scale(x, chunk_.l2_scales[i], width, adds ? x : to);
      if (adds) simd_.add(to, x, width, to);
    }
  }

  void through_decays(int64_t row) {
    const float rate = std::exp(t_.a_log.row(0)[head_]), bias = t_.dt_bias.row(0)[head_];
    const int64_t column = heads_.a_column(head_);
    for (int64_t i = 0; i < chunk_.size; ++i) {
      const float da = -d_log_decay_[i] * rate * sigmoid_of(t_.gates.row(row + i)[column] + bias);
      t_.d_gates.row(row + i)[column] = da;
      if (!sums_) continue;
      sums_[norm_.width] += d_log_decay_[i] * chunk_.log_decay[i];
      sums_[norm_.width + 1] += da;
    }
  }

  const Args<DeltaRuleBackwardOp>& t_;
  const DeltaHeads& heads_;
  const VectorKernels& simd_;
  const NormRow norm_;
  const int64_t first_, end_;
  float* const states_;
  int64_t head_ = 0;
  float* sums_ = nullptr;  // this head's row of DeltaWorkspace's sums, if there are any

  DeltaChunk chunk_;
  const Tensor d_state_, transposed_d_state_, deltas_, transposed_deltas_;
  const Tensor d_values_, d_qk_;  // each has the queries' rows and then the keys'
  alignas(64) float d_dots_[2 * kDeltaChunk][kDeltaChunk];
  alignas(64) float d_decays_from_[kDeltaChunk];  // of log D[i, j], summed over the rows i seen so far
  float d_log_decay_[kDeltaChunk];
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
