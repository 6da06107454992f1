#include "backends/cpu/ops/delta_rule/chunk.h"

#include <algorithm>

namespace lathe::cpu {
namespace {

// Rows of a result for each call of the matmul kernel: whole tiles on every instruction set.
constexpr int64_t kDeltaBlockRows = 12;

float softplus(float x) { return std::max(x, 0.0f) + std::log1p(std::exp(-std::abs(x))); }

}  // namespace

DeltaChunk::DeltaChunk(const VectorKernels& simd, const DeltaHeads& heads, const Inputs& inputs,
                       BumpAllocator& scratch)
    : simd_(simd),
      heads_(heads),
      inputs_(inputs),
      qk_(scratch.take(2 * kDeltaChunk, heads.key_width)),
      transposed_keys_(scratch.take(heads.key_width, kDeltaChunk)) {}

void DeltaChunk::normalise(int64_t column, int64_t first_row, float shrink) {
  const Tensor from = part(inputs_.qkv, column, heads_.key_width);
  float* scales = l2_scales + first_row;
  for (int64_t i = 0; i < size; ++i) scales[i] = simd_.dot(from.row(i), from.row(i), from.cols);
  for (int64_t i = 0; i < size; ++i)
    scales[i] = 1 / std::sqrt((scales[i] + DeltaRuleOp::kL2Epsilon) * shrink);
  for (int64_t i = 0; i < size; ++i) simd_.scale(from.row(i), scales[i], from.cols, qk_.row(first_row + i));
}

// Decays are products of factors of at most 1. Unlike differences of summed logarithms, they neither overflow
// nor lose the weak decays that follow a strong one.
void DeltaChunk::load_keys(int64_t head, int64_t first, int64_t end) {
  head_ = head;
  first_ = first;
  size = std::min(kDeltaChunk, end - first);
  prefetch_count_ = prefetch_index_ = 0;
  normalise(heads_.key_column(head), size, 1);
  const float rate = std::exp(inputs_.a_log.row(0)[head]), bias = inputs_.dt_bias.row(0)[head];
  for (int64_t i = 0; i < size; ++i)
    log_decay[i] = inputs_.gates.row(first + i)[heads_.a_column(head)] + bias;
  alignas(64) float row[kDeltaChunk] = {};
  float from_state = 1;
  for (int64_t i = 0; i < size; ++i) {
    log_decay[i] = -rate * softplus(log_decay[i]);
    const float decay = std::exp(log_decay[i]);
    for (float& value : row) value *= decay;
    row[i] = 1;
    std::copy_n(row, kDeltaChunk, decays[i]);
    decay_from_state[i] = from_state *= decay;
  }
}

// The loops over whole rows have a constant length, so that the compiler vectorizes them.
void DeltaChunk::load_scores() {
  normalise(heads_.query_column(head_), 0, static_cast<float>(heads_.key_width));
  transpose(keys(), transposed_keys_);
  if (size < kDeltaChunk) std::fill_n(dots[0], 2 * size * kDeltaChunk, 0.0f);
  multiply(queries_and_keys(), transposed_keys_, {dots, 2 * size, size, kDeltaChunk});
  for (int64_t i = 0; i < size; ++i) {
    const float factor = -(beta[i] = sigmoid_of(inputs_.gates.row(first_ + i)[heads_.b_column(head_)]));
    for (int64_t j = 0; j < kDeltaChunk; ++j) {
      scores[i][j] = decays[i][j] * dots[i][j];
      corrections[i][j] = factor * decays[i][j] * dots[size + i][j];
    }
  }
}

void DeltaChunk::multiply(const LeftOperand& a, const Tensor& b, const Tensor& c, bool accumulate) {
  for (int64_t row = 0; row < c.rows; row += kDeltaBlockRows) {
    prefetch_some();
    simd_.matmul({.a = a.data + row * a.row,
                  .a_row = a.row,
                  .a_step = a.step,
                  .b = b.data,
                  .b_step = 4 * b.stride,
                  .b_panel = 4 * simd_.panel_width,
                  .c = c.row(row),
                  .c_row = c.stride,
                  .m = std::min(kDeltaBlockRows, c.rows - row),
                  .n = c.cols,
                  .k = a.depth,
                  .accumulate = accumulate});
  }
}

// Substitution by blocks of rows: one matmul adds the finished blocks, and then each row adds its own
// block's.
void DeltaChunk::solve(const Tensor& x, bool transposed) {
  constexpr int64_t kBlock = 6;
  const Tensor matrix = square(corrections[0]);
  // Ranges count from the end of the chunk for the transposed matrix, which is upper triangular.
  const auto add = [&](int64_t to, int64_t rows, int64_t from, int64_t depth) {
    if (depth == 0) return;
    if (transposed) {
      to = size - to - rows;
      from = size - from - depth;
    }
    multiply(transposed ? LeftOperand::transposed(matrix.row_range(from, depth).col_range(to, rows))
                        : LeftOperand(matrix.row_range(to, rows).col_range(from, depth)),
             x.row_range(from, depth), x.row_range(to, rows), true);
  };
  for (int64_t block = 0; block < size; block += kBlock) {
    const int64_t rows = std::min(kBlock, size - block);
    add(block, rows, 0, block);
    for (int64_t i = 1; i < rows; ++i) add(block + i, 1, block, i);
  }
}

void DeltaChunk::prefetch(const Tensor& rows) {
  if (rows.rows > 0 && prefetch_count_ < kMaxPrefetches) prefetches_[prefetch_count_++] = rows;
}

void DeltaChunk::prefetch_some() {
  constexpr int kRowsAtOnce = 4;
  for (int i = 0; i < kRowsAtOnce && prefetch_index_ < prefetch_count_; ++i) {
    Tensor& rows = prefetches_[prefetch_index_];
    for (int64_t j = 0; j < rows.cols; j += 16) __builtin_prefetch(rows.row(0) + j, 0, 2);
    rows.data = rows.row(1);
    if (--rows.rows == 0) ++prefetch_index_;
  }
}

}  // namespace lathe::cpu
