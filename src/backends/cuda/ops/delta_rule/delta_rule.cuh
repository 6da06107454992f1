#pragma once

#include "backends/cuda/common/launch.cuh"
#include "ops/nn/delta_rule.h"

// The gated delta rule as its recurrence. Each column of a state evolves without the others, and so does each
// row once the deltas are known. So a few lanes keep one column or row in registers and scan a sequence with
// it, and no block ever synchronizes.
namespace lathe::cuda {

// A column or a row of a state, or a vector that meets it. Elements past the width are zero.
struct StateSlice {
  static constexpr int kLanes = 8, kPerLane = 16, kMaxWidth = kLanes * kPerLane;

  float values[kPerLane] = {};

  __device__ static int element(int i) { return i * kLanes + lane_index() % kLanes; }
  __device__ static StateSlice load(const float* from, int64_t width, int64_t stride = 1) {
    StateSlice slice;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) slice.values[i] = element(i) < width ? from[element(i) * stride] : 0;
    return slice;
  }
  __device__ void store(float* to, int64_t width, int64_t stride) const {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (element(i) < width) to[element(i) * stride] = values[i];
    }
  }

  __device__ void scale(float factor) {
#pragma unroll
    for (float& value : values) value *= factor;
  }
  __device__ void add(float factor, const StateSlice& x) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) values[i] += factor * x.values[i];
  }
  // Every lane of the warp must call it.
  __device__ float dot(const StateSlice& x) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) sum += values[i] * x.values[i];
    return warp_reduce<Sum, kLanes>(sum);
  }
};

// A thread's place in a scan over `count` slices of each state.
struct DeltaScan {
  static constexpr int kThreads = 128;

  int64_t sequence, head, first, end;
  int64_t index;  // of its slice. Spare lanes repeat the last one, so that they can join in the shuffles
  bool is_real, writes;

  static Grid grid(const DeltaHeads& heads, const Tensor& offsets, int64_t count) {
    return {offsets.rows - 1, heads.value, ceil_div(count * StateSlice::kLanes, kThreads), kThreads};
  }
  __device__ DeltaScan(View<int32_t> offsets, int64_t count)
      : sequence(blockIdx.x), head(blockIdx.y), first(offsets[sequence]), end(offsets[sequence + 1]) {
    index = (int64_t{blockIdx.z} * kThreads + thread_index()) / StateSlice::kLanes;
    is_real = index < count;
    writes = is_real && lane_index() % StateSlice::kLanes == 0;
    if (!is_real) index = count - 1;
  }
};

// A thread's place in a kernel with a warp for each head of each token.
struct TokenHead {
  static constexpr int kWarps = 4;

  int64_t row, head;

  static Grid grid(int64_t rows, int64_t heads) { return {rows, ceil_div(heads, kWarps), 1, kWarps * kWarp}; }
  __device__ TokenHead() : row(blockIdx.x), head(int64_t{blockIdx.y} * kWarps + warp_index()) {}
};

// The sum of term(j) for j < width, in every lane of a warp.
template <class Term>
__device__ float warp_sum_of(int64_t width, Term term) {
  float sum = 0;
  for (int64_t j = lane_index(); j < width; j += kWarp) sum += term(j);
  return warp_reduce(sum);
}

__device__ inline float delta_sigmoid(float x) { return 1 / (1 + expf(-x)); }

// What the scans read of each token, in the workspace.
struct DeltaTokens {
  View<float> qk;                      // normalised, in the columns that they have in qkv
  View<float> beta, log_decay, decay;  // [tokens, value heads]

  DeltaTokens(const DeltaHeads& heads, int64_t rows, BumpAllocator& allocator)
      : qk(allocator.take(rows, 2 * heads.keys_width())),
        beta(allocator.take(rows, heads.value)),
        log_decay(allocator.take(rows, heads.value)),
        decay(allocator.take(rows, heads.value)) {}
};

void prepare_delta_tokens(const DeltaHeads& heads, const Tensor& qkv, const Tensor& gates,
                          const Tensor& a_log, const Tensor& dt_bias, const DeltaTokens& tokens, Context& c);

// What the L2 norm multiplies a query or a key by.
template <class T>
__device__ float l2_scale(const T* x, int64_t width, bool is_query) {
  const float squares = warp_sum_of(width, [&](int64_t j) { return widen(x[j]) * widen(x[j]); });
  return 1 / sqrtf((squares + DeltaRuleOp::kL2Epsilon) * static_cast<float>(is_query ? width : 1));
}

__device__ inline float output_rstd(const DeltaRuleOp& op, const float* o) {
  const float squares = warp_sum_of(op.heads.value_width, [&](int64_t j) { return o[j] * o[j]; });
  return 1 / sqrtf(squares / static_cast<float>(op.heads.value_width) + op.epsilon);
}

}  // namespace lathe::cuda
