#include "backends/cpu/ops/delta_rule/gradient.h"

#include <algorithm>
#include <numeric>

namespace lathe::cpu {

void DeltaGradient::run(int64_t head, float* sums) {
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

Tensor DeltaGradient::decayed_deltas() {
  const Tensor saved = values_of(t_.deltas);
  for (int64_t i = 0; i < saved.rows; ++i)
    simd_.scale(saved.row(i), chunk_.decay_to_end(i), saved.cols, deltas_.row(i));
  return deltas_.row_range(0, saved.rows);
}

void DeltaGradient::rebuild_state_after(int64_t row) {
  chunk_.load_keys(head_, row, end_);
  const int64_t next = row + kDeltaChunk, rows = std::min(kDeltaChunk, end_ - next);
  chunk_.prefetch(t_.qkv.row_range(next, rows).col_range(heads_.key_column(head_), heads_.key_width));
  chunk_.prefetch(t_.deltas.row_range(next, rows).col_range(head_ * norm_.width, norm_.width));
  const Tensor state = transposed_state_before(next);
  if (row > first_)
    simd_.scale(transposed_state_before(row).row(0), chunk_.total_decay(), state.size(), state.row(0));
  chunk_.multiply(LeftOperand::transposed(decayed_deltas()), chunk_.keys(), state, row > first_);
}

void DeltaGradient::prefetch(int64_t row) {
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

void DeltaGradient::through_gated_norm() {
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

void DeltaGradient::through_deltas(bool has_next) {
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

void DeltaGradient::through_scores() {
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

void DeltaGradient::through_states(int64_t row, bool has_next) {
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
      d_decay += simd_.dot(qk.row(i), d_qk.row(i), qk.cols) + simd_.dot(qk.row(size + i), dk.row(i), qk.cols);
      d_log_decay_[i] += d_decay;
    }
    chunk_.multiply(LeftOperand::transposed(qk), d_products, d_state_, has_next);
  }
  chunk_.multiply(d_dots, chunk_.keys(), d_qk, has_state);
  chunk_.multiply(LeftOperand::transposed(d_dots), qk, dk, true);
  if (has_next) chunk_.multiply(decayed_deltas(), transposed_d_state_, dk, true);
}

void DeltaGradient::through_l2_norms(int64_t row) {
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

void DeltaGradient::through_decays(int64_t row) {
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

}  // namespace lathe::cpu
