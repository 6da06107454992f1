#pragma once

#include "backends/cuda/common/launch.cuh"
#include "ops/nn/norm.h"

namespace lathe::cuda {

// 0 for an RMS norm. values(col) gives one of this thread's packs, with zeros past the row's end.
template <bool kWide, class Values>
__device__ float row_mean(const NormOp& op, int cols, Values values) {
  if (op.kind == NormKind::rms) return 0;
  float sum = 0;
  each_own_pack<kWide>(cols, [&](int col, int) {
    const Floats x = values(col);
#pragma unroll
    for (int i = 0; i < kPack; ++i) sum += x[i];
  });
  return block_reduce(sum) / static_cast<float>(cols);
}

__device__ inline float rstd(const NormOp& op, float squares, int cols) {
  return 1 / sqrtf(squares / static_cast<float>(cols) + op.epsilon);
}

// `weight` may be null.
__device__ inline Floats norm_weights(const NormOp& op, const float* weight, int col, int count) {
  Floats weights = weight ? load(weight + col, count) : Floats{};
#pragma unroll
  for (int i = 0; i < kPack; ++i) weights[i] += op.weight_offset;
  return weights;
}

struct RowMoments {
  float mean, rstd;

  __device__ Floats normalised(Floats x, const Floats& weights, const Floats& biases) const {
#pragma unroll
    for (int i = 0; i < kPack; ++i) x[i] = (x[i] - mean) * rstd * weights[i] + biases[i];
    return x;
  }
};

// The whole block normalises one row, and calls take(col, elements left, pack). `weight` and `bias` may be
// null.
template <bool kWide, class Values, class Take>
__device__ RowMoments normalise_row(const NormOp& op, int cols, Values values, const float* weight,
                                    const float* bias, Take take) {
  const float mean = row_mean<kWide>(op, cols, values);
  float squares = 0;
  each_own_pack<kWide>(cols, [&](int col, int count) {
    const Floats x = values(col);
#pragma unroll
    for (int i = 0; i < kPack; ++i) squares += i < count ? (x[i] - mean) * (x[i] - mean) : 0;
  });
  const RowMoments moments{mean, rstd(op, block_reduce(squares), cols)};
  each_own_pack<kWide>(cols, [&](int col, int count) {
    const Floats weights = norm_weights(op, weight, col, count),
                 biases = bias ? load(bias + col, count) : Floats{};
    take(col, count, moments.normalised(values(col), weights, biases));
  });
  return moments;
}

}  // namespace lathe::cuda
