#pragma once

#include <cmath>
#include <utility>

#include "backends/cpu/context.h"
#include "backends/cpu/matmul/matmul.h"
#include "backends/cpu/ops/bump_allocator.h"
#include "ops/nn/delta_rule.h"

// The gated delta rule, a chunk of tokens at a time, so that all of its work is matmuls. Let S be the state
// before a chunk, D[i, j] the decay from after token j to after token i, and g[i] that from S. Then
//   delta[i] = beta[i] (v[i] - g[i] S^T k[i] - sum over j < i of D[i, j] (k[i] . k[j]) delta[j])
//   o[i] = g[i] S^T q[i] + sum over j <= i of D[i, j] (q[i] . k[j]) delta[j]
//   next S = g[last] S + sum over j of D[last, j] k[j] delta[j]^T
// For a chunk of one token, as in decoding, that is the recurrence itself.
namespace lathe::cpu {

// Work within a chunk grows with its length, and the passes over the state shrink. With heads of 128, this
// keeps each under a quarter of the products with the state.
constexpr int64_t kDeltaChunk = 32;

// A matmul's left operand, which may be read transposed at no cost.
struct LeftOperand {
  const float* data;
  int64_t row, step, depth;

  LeftOperand(const Tensor& a) : data(a.row(0)), row(a.stride), step(1), depth(a.cols) {}
  static LeftOperand transposed(const Tensor& a) {
    LeftOperand left(a);
    std::swap(left.row, left.step);
    left.depth = a.rows;
    return left;
  }
};

// What the forward and the backward pass both compute for a chunk of one value head.
class DeltaChunk {
 public:
  using Square = float[kDeltaChunk][kDeltaChunk];

  struct Inputs {
    Tensor qkv, gates, a_log, dt_bias;
  };

  static int64_t scratch_floats(const DeltaHeads& heads) { return 3 * kDeltaChunk * heads.key_width; }
  DeltaChunk(const VectorKernels& simd, const DeltaHeads& heads, const Inputs& inputs,
             BumpAllocator& scratch);

  // Moves to the chunk that starts at row `first`, and loads its keys and decays.
  void load_keys(int64_t head, int64_t first, int64_t end);
  // After that, loads the rest.
  void load_scores();

  Tensor queries_and_keys() const { return qk_.row_range(0, 2 * size); }
  Tensor keys() const { return qk_.row_range(size, size); }
  // The chunk's part of a matrix with a row for each token.
  Tensor part(const Tensor& all, int64_t column, int64_t width) const {
    return all.row_range(first_, size).col_range(column, width);
  }
  Tensor square(float* data) const { return {data, size, size, kDeltaChunk}; }
  float total_decay() const { return decay_from_state[size - 1]; }
  float decay_to_end(int64_t token) const { return decays[size - 1][token]; }

  // c = a * b, or c += a * b.
  void multiply(const LeftOperand& a, const Tensor& b, const Tensor& c, bool accumulate = false);
  // In place, x = (I - corrections)^-1 x, or the same with the transposed matrix.
  void solve(const Tensor& x, bool transposed);
  void transpose(const Tensor& from, const Tensor& to) const {
    simd_.transpose(from.data, from.stride, from.rows, from.cols, to.data, to.stride);
  }
  // Has the next matmuls prefetch `rows`. A head's columns are too short a run for the hardware to do so.
  void prefetch(const Tensor& rows);

  int64_t size = 0;
  float beta[kDeltaChunk], log_decay[kDeltaChunk], decay_from_state[kDeltaChunk];
  float l2_scales[2 * kDeltaChunk];                      // of the rows of queries_and_keys()
  alignas(64) Square decays;                             // D, which is zero above the diagonal
  alignas(64) float dots[2 * kDeltaChunk][kDeltaChunk];  // queries_and_keys() * keys()^T
  alignas(64) Square scores;                             // D[i, j] (q[i] . k[j])
  alignas(64) Square corrections;  // -beta[i] D[i, j] (k[i] . k[j]), read only for j < i

 private:
  void normalise(int64_t column, int64_t first_row, float shrink);
  void prefetch_some();

  const VectorKernels& simd_;
  const DeltaHeads& heads_;
  const Inputs inputs_;
  const Tensor qk_, transposed_keys_;
  int64_t head_ = 0, first_ = 0;

  static constexpr int kMaxPrefetches = 16;
  Tensor prefetches_[kMaxPrefetches];
  int prefetch_count_ = 0, prefetch_index_ = 0;
};

inline float sigmoid_of(float x) { return 1 / (1 + std::exp(-x)); }

}  // namespace lathe::cpu
