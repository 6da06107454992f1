#pragma once

#include "backends/cuda/common/launch.cuh"

// Warp-level matmuls on tiles in shared memory, for attention and LoRA.
namespace lathe::cuda {

// A warp multiplies this many rows, and k is a multiple of it.
constexpr int kWarpRows = 16;

// Rows are 16 bytes longer than their data, which avoids bank conflicts.
template <class T, int kCols>
struct Tile {
  static constexpr int kVector = 16 / sizeof(T);
  static constexpr int kPitch = kCols + kVector;

  T* data;

  static constexpr int bytes(int rows) { return rows * kPitch * static_cast<int>(sizeof(T)); }
  // Takes `rows` rows of shared memory and moves `next` past them.
  __device__ static Tile take(std::byte*& next, int rows) {
    next += bytes(rows);
    return {reinterpret_cast<T*>(next - bytes(rows))};
  }

  __device__ T* at(int row, int col) const { return data + row * kPitch + col; }
  __device__ Tile from(int row, int col = 0) const { return {at(row, col)}; }

  // The whole block copies columns [begin, end) of the rows that source(row) points to, and zeroes the rest,
  // with the rows for which it gives null. The tile is ready after wait_for_tiles().
  template <class Source>
  __device__ void fill(int rows, int begin, int end, Source source) const {
    constexpr int kVectors = kCols / kVector;
#pragma unroll 1
    for (int i = thread_index(); i < rows * kVectors; i += thread_count()) {
      const int row = i / kVectors, col = i % kVectors * kVector;
      const T* from = source(row);
      if (!from || col >= end || col + kVector <= begin) {
        *reinterpret_cast<uint4*>(at(row, col)) = uint4{};
      } else if (col >= begin && col + kVector <= end && is_aligned(from + col)) {
        cp_async(at(row, col), from + col);
      } else {
#pragma unroll 1
        for (int j = col; j < col + kVector; ++j) *at(row, j) = j >= begin && j < end ? from[j] : T{};
      }
    }
  }
};

__device__ inline void wait_for_tiles() {
  cp_async_wait();
  __syncthreads();
}

// A warp's [16, kCols] of f32 accumulators, in the fragment layout of mma.sync. A lane holds two rows, its
// `halves`, and of each 8 columns two neighbours. Four neighbouring lanes share a row.
template <int kCols>
struct Accumulator {
  float values[kCols / 8][4] = {};

  __device__ static int row(int half) { return lane_index() / 4 + 8 * half; }
  __device__ static int col(int block, int i) { return 8 * block + 2 * (lane_index() % 4) + i % 2; }

  // Calls f(half, col, value, the same element of `other`).
  template <class Function>
  __device__ void each_with(Accumulator& other, Function f) {
#pragma unroll
    for (int block = 0; block < kCols / 8; ++block) {
#pragma unroll
      for (int i = 0; i < 4; ++i) f(i / 2, col(block, i), values[block][i], other.values[block][i]);
    }
  }

  // Calls f(half, col, value).
  template <class Function>
  __device__ void each(Function f) {
    each_with(*this, [&](int half, int col, float& value, float&) { f(half, col, value); });
  }

  // Writes the first `cols` columns of one of this lane's rows.
  template <class T>
  __device__ void store_row(int half, T* to, int cols, float factor = 1) const {
    const bool in_pairs = sizeof(T) == 2 && cols % 2 == 0 && is_aligned(to, 4);
#pragma unroll
    for (int block = 0; block < kCols / 8; ++block) {
      const int j = col(block, 0);
      const float first = values[block][2 * half] * factor, second = values[block][2 * half + 1] * factor;
      if (j >= cols) continue;
      if (in_pairs) {
        *reinterpret_cast<uint32_t*>(to + j) = narrow_pair<T>(first, second);
      } else {
        to[j] = narrow<T>(first);
        if (j + 1 < cols) to[j + 1] = narrow<T>(second);
      }
    }
  }

  // Into 16 rows that only this warp uses. They can be read as soon as this returns.
  template <class T>
  __device__ void stage(Tile<T, kCols> tile) const {
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; ++half) store_row(half, tile.at(row(half), 0), kCols);
    __syncwarp();
  }
};

// Which dimension of an operand's tile is contiguous, as in CUTLASS's K-major and MN-major.
enum class Major : uint8_t { k, mn };

// sums += a * b for one whole warp, over kDepth terms. With Major::k, a is [16, depth] and b is [cols,
// depth]; with Major::mn they are [depth, 16] and [depth, cols].
template <int kDepth, Major kA, Major kB, int kCols, class T, int kACols, int kBCols>
__device__ void warp_matmul(Accumulator<kCols>& sums, Tile<T, kACols> a, Tile<T, kBCols> b) {
  constexpr bool kTransposeA = kA == Major::mn, kTransposeB = kB == Major::mn;
  if constexpr (sizeof(T) == 4) {
    // The tensor cores would round f32 to 10 bits.
#pragma unroll 1
    for (int k = 0; k < kDepth; ++k) {
      sums.each([&](int half, int col, float& sum) {
        const int row = Accumulator<kCols>::row(half);
        sum += *(kTransposeA ? a.at(k, row) : a.at(row, k)) * *(kTransposeB ? b.at(k, col) : b.at(col, k));
      });
    }
  } else {
    // Of the four 8 x 8 matrices, a's go down its rows first, and b's along the depth first.
    const int line = lane_index() % 8, inner = lane_index() / 8 % 2 * 8, outer = lane_index() / 16 * 8;
#pragma unroll 2
    for (int k = 0; k < kDepth; k += kWarpRows) {
      uint32_t left[4], right[4];
      ldmatrix_x4<kTransposeA>(left,
                               kTransposeA ? a.at(k + outer + line, inner) : a.at(inner + line, k + outer));
#pragma unroll
      for (int n = 0; n < kCols; n += 16) {
        ldmatrix_x4<kTransposeB>(
            right, kTransposeB ? b.at(k + inner + line, n + outer) : b.at(n + outer + line, k + inner));
        mma_m16n8k16<std::is_same_v<T, Bf16>>(sums.values[n / 8], left, right[0], right[1]);
        mma_m16n8k16<std::is_same_v<T, Bf16>>(sums.values[n / 8 + 1], left, right[2], right[3]);
      }
    }
  }
}

}  // namespace lathe::cuda
