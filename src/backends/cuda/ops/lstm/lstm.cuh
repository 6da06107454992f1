#pragma once

#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/ops/kernels.h"

// What the LSTM's forward and backward kernels share. There are two paths:
// - persistent: if weight_hh fits a block's shared memory and there is no projection, a block takes a
//   sequence through all of its steps, with a thread for each gate of each unit;
// - stepwise: otherwise each step is a matmul in cuBLASLt and a kernel with a thread for each unit.
namespace lathe::cuda {

struct LstmSteps {
  View<int32_t> offsets, rows;
  int sequences, hidden, width;
  bool reverse;

  template <class Operands>
  LstmSteps(const LstmOp& op, const Operands& t)
      : offsets(t.offsets),
        rows(t.rows),
        sequences(static_cast<int>(t.offsets.rows) - 1),
        hidden(static_cast<int>(t.weight_hh.rows / 4)),
        width(static_cast<int>(t.y.cols)),
        reverse(op.reverse) {}

  __device__ int length(int s) const { return offsets[s + 1] - offsets[s]; }
  __device__ int64_t row(int s, int step) const {
    const int token = reverse ? offsets[s + 1] - 1 - step : offsets[s] + step;
    return rows ? rows[token] : token;
  }

  // The lengths are on the device, so the stepwise path runs as many steps as the longest could have.
  int64_t max_steps(int64_t tokens, const Limits& limits) const {
    const int64_t most = tokens - sequences + 1;
    return limits.sequence_length > 0 ? std::min(most, limits.sequence_length) : most;
  }
  Grid unit_grid() const { return {.x = sequences, .y = ceil_div(hidden, Grid{}.threads)}; }
};

// In LstmSteps::unit_grid().
__device__ inline int own_sequence() { return static_cast<int>(blockIdx.x); }
__device__ inline int own_unit() { return static_cast<int>(blockIdx.y) * thread_count() + thread_index(); }

template <class T>
__device__ float value_or_zero(View<T> matrix, int64_t row, int col) {
  return matrix ? widen(*matrix.at(row, col)) : 0;
}

// A persistent block's shared memory: a row of weights for each thread, then the vectors that they multiply,
// double-buffered so that a step needs one barrier. Rows are an odd number of 16-byte words apart, which
// avoids bank conflicts.
template <class T>
struct PersistentBlock {
  int hidden, padded;

  constexpr explicit PersistentBlock(int hidden)
      : hidden(hidden), padded(static_cast<int>(round_up(hidden, kPack))) {}

  constexpr int threads() const { return static_cast<int>(round_up(4 * hidden, kWarp)); }
  constexpr int weight_stride() const {
    constexpr int kWord = 16 / sizeof(T);
    return (padded / kWord | 1) * kWord;
  }
  constexpr int vector_stride() const { return padded + 4; }
  constexpr int64_t weight_bytes() const { return int64_t{threads()} * weight_stride() * sizeof(T); }
  constexpr int64_t bytes() const { return weight_bytes() + int64_t{8} * vector_stride() * 4; }

  bool suits(const Tensor& weight_hr, const Device& device) const {
    return !weight_hr && threads() <= kMaxThreads && bytes() <= device.shared_bytes;
  }
  Grid grid(int sequences) const { return {.x = sequences, .threads = threads(), .shared_bytes = bytes()}; }

  __device__ T* weights(int thread) const {
    return reinterpret_cast<T*>(shared_memory()) + thread * weight_stride();
  }
  __device__ float* vector(int step, int gate = 0) const {
    return reinterpret_cast<float*>(shared_memory() + weight_bytes()) +
           (step % 2 * 4 + gate) * vector_stride();
  }

  // Thread 4 * unit + gate gets that gate's row `unit` of weight_hh, or its column. All padding is zero.
  __device__ void fill(View<T> weight_hh, bool columns) const {
    for (int i = thread_index(); i < bytes() / 16; i += thread_count())
      reinterpret_cast<uint4*>(shared_memory())[i] = uint4{};
    __syncthreads();
#pragma unroll 8
    for (int i = thread_index(); i < 4 * hidden * hidden; i += thread_count()) {
      const int row = i / hidden, col = i % hidden, gate = row / hidden, unit = row % hidden;
      weights(4 * (columns ? col : unit) + gate)[columns ? unit : col] = *weight_hh.at(row, col);
    }
    __syncthreads();
  }

  // This thread's weights times a vector.
  __device__ float dot(const float* values) const {
    const T* own = weights(thread_index());
    float sums[4] = {};
#pragma unroll 4
    for (int k = 0; k < padded; k += kPack) {
      const Floats w = load_aligned(own + k).widened(), v = load_aligned(values + k).widened();
#pragma unroll
      for (int i = 0; i < kPack; ++i) sums[i % 4] += w[i] * v[i];
    }
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
};

// One number for each gate of a unit.
struct Gates {
  float input, forget, candidate, output;

  __device__ float operator[](int gate) const {
    return gate == 0 ? input : gate == 1 ? forget : gate == 2 ? candidate : output;
  }
};

// From the four threads of a unit in a persistent block.
__device__ inline Gates gather_gates(float own) {
  const int first = lane_index() / 4 * 4;
  const float input = __shfl_sync(kAllLanes, own, first), forget = __shfl_sync(kAllLanes, own, first + 1);
  const float candidate = __shfl_sync(kAllLanes, own, first + 2),
              output = __shfl_sync(kAllLanes, own, first + 3);
  return {input, forget, candidate, output};
}

}  // namespace lathe::cuda
