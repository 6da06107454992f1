#pragma once

#include "backends/cuda/common/launch.cuh"

// Warp-level matmuls on tiles in shared memory, for attention and LoRA.
namespace lathe::cuda {

// A warp multiplies this many rows, and k is a multiple of it.
constexpr int kWarpRows = 16;

// A source for Tile::fill(): rows that lie `stride` apart, of which [begin, end) exist.
template <class T>
struct StridedRows {
  const T* first;
  uint32_t stride;
  int begin, end;

  __device__ bool aligned() const { return is_aligned(first) && stride % (16 / sizeof(T)) == 0; }
  __device__ bool has(int row) const { return row >= begin && row < end; }
  // In bytes and unsigned, an address takes one multiply-add.
  __device__ const T* at(int row) const {
    const uint32_t stride_bytes = stride * sizeof(T);
    return reinterpret_cast<const T*>(reinterpret_cast<const std::byte*>(first) +
                                      uint64_t{stride_bytes} * static_cast<uint32_t>(row));
  }
  __device__ StridedRows from(int row, int col) const {
    return {at(row) + col, stride, begin - row, end - row};
  }
};

// Rows are 16 bytes longer than their data, which avoids bank conflicts.
template <class T, int kCols, int kPitch = kCols + 16 / sizeof(T)>
struct Tile {
  static constexpr int kVector = 16 / sizeof(T);

  T* data;

  static constexpr int bytes(int rows) { return rows * kPitch * static_cast<int>(sizeof(T)); }
  // Takes `rows` rows of shared memory and moves `next` past them.
  __device__ static Tile take(std::byte*& next, int rows) {
    next += bytes(rows);
    return {reinterpret_cast<T*>(next - bytes(rows))};
  }

  __device__ T* at(int row, int col) const { return data + row * kPitch + col; }
  __device__ Tile from(int row, int col = 0) const { return {at(row, col)}; }
  // Narrower tiles side by side, which share the padding.
  template <int kPartCols>
  __device__ Tile<T, kPartCols, kPitch> part(int index) const {
    return {at(0, index * kPartCols)};
  }

  // A block of kThreads copies columns [begin, end) of the source's rows. It zeroes the other columns, and
  // the rows that the source lacks. The tile is ready after wait_for_tiles().
  template <int kRows, int kThreads, class Source>
  __device__ void fill(const Source& source, int begin, int end) const {
    const bool whole_vectors = (begin <= 0 || begin % kVector == 0) && (end >= kCols || end % kVector == 0);
    if (!whole_vectors || !source.aligned()) return fill_unaligned(kRows, source, begin, end);

    // A thread keeps its column, so that its addresses differ by constants.
    constexpr int kRowThreads = kCols / kVector < kThreads ? kCols / kVector : kThreads;
    constexpr int kRowStep = kThreads / kRowThreads;
    static_assert(kThreads % kRowThreads == 0 && kRows % kRowStep == 0);
    const int row = static_cast<int>(threadIdx.x / kRowThreads);
#pragma unroll 1
    for (int first_col = 0; first_col < kCols; first_col += kRowThreads * kVector) {
      const int col = first_col + static_cast<int>(threadIdx.x % kRowThreads) * kVector;
      const Source mine = source.from(row, col);
      const bool wanted = col >= begin && col < end;
#pragma unroll
      for (int i = 0; i < kRows; i += kRowStep)
        cp_async_or_zero(from(row, col).at(i, 0), mine.at(i), wanted && mine.has(i));
    }
  }

  template <class Source>
  __device__ void fill_unaligned(int rows, const Source& source, int begin, int end) const {
    constexpr int kVectors = kCols / kVector;
#pragma unroll 1
    for (int i = thread_index(); i < rows * kVectors; i += thread_count()) {
      const int row = i / kVectors, col = i % kVectors * kVector;
      const T* from = source.at(row);
      if (!source.has(row) || col >= end || col + kVector <= begin) {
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

// Also a barrier: after it, a tile that the block has finished reading may be filled again.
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

// Loads 16 x 16 of a tile of 16-bit numbers as four 8 x 8 matrices. They go down the tile's rows first with
// kDownFirst, and along its columns first without.
template <bool kDownFirst, bool kTransposed, class T, int kCols, int kPitch>
__device__ void load_matrices(uint32_t (&words)[4], Tile<T, kCols, kPitch> tile, int row, int col) {
  const int lane = static_cast<int>(threadIdx.x % kWarp);
  const int line = lane % 8, inner = lane / 8 % 2 * 8, outer = lane / 16 * 8;
  const auto mine = kDownFirst ? tile.from(inner + line, outer) : tile.from(outer + line, inner);
  ldmatrix_x4<kTransposed>(words, mine.at(row, col));
}

// A warp's [16, kDepth] of 16-bit numbers in registers, as the left operand of mma.sync.
template <class T, int kDepth>
struct Fragments {
  uint32_t words[kDepth / kWarpRows][4];

  __device__ explicit Fragments(Tile<T, kDepth> tile) {
#pragma unroll
    for (int k = 0; k < kDepth; k += kWarpRows) load_matrices<true, false>(words[k / kWarpRows], tile, 0, k);
  }

  // Two neighbouring blocks of an accumulator have the layout of one operand, so no lane needs another's.
  __device__ explicit Fragments(const Accumulator<kDepth>& sums) {
#pragma unroll
    for (int block = 0; block < kDepth / 8; ++block) {
      const float(&values)[4] = sums.values[block];
      words[block / 2][block % 2 * 2] = narrow_pair<T>(values[0], values[1]);
      words[block / 2][block % 2 * 2 + 1] = narrow_pair<T>(values[2], values[3]);
    }
  }
};

// Adds the 16 terms from k on. The matrices of b go along the depth first.
template <Major kB, int kCols, class T, int kBCols, int kBPitch>
__device__ void mma_step(Accumulator<kCols>& sums, const uint32_t (&left)[4], Tile<T, kBCols, kBPitch> b,
                         int k) {
  constexpr bool kTransposed = kB == Major::mn;
#pragma unroll
  for (int n = 0; n < kCols; n += 16) {
    uint32_t right[4];
    load_matrices<kTransposed, kTransposed>(right, b, kTransposed ? k : n, kTransposed ? n : k);
    mma_m16n8k16<std::is_same_v<T, Bf16>>(sums.values[n / 8], left, right[0], right[1]);
    mma_m16n8k16<std::is_same_v<T, Bf16>>(sums.values[n / 8 + 1], left, right[2], right[3]);
  }
}

// sums += a * b for one whole warp, over kDepth terms. With Major::k, a is [16, depth] and b is [cols,
// depth]; with Major::mn they are [depth, 16] and [depth, cols].
template <int kDepth, Major kA, Major kB, int kCols, class T, int kACols, int kAPitch, int kBCols,
          int kBPitch>
__device__ void warp_matmul(Accumulator<kCols>& sums, Tile<T, kACols, kAPitch> a,
                            Tile<T, kBCols, kBPitch> b) {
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
#pragma unroll 8
    for (int k = 0; k < kDepth; k += kWarpRows) {
      uint32_t left[4];
      load_matrices<!kTransposeA, kTransposeA>(left, a, kTransposeA ? k : 0, kTransposeA ? 0 : k);
      mma_step<kB>(sums, left, b, k);
    }
  }
}

template <int kDepth, Major kA, Major kB, int kCols, class T, int kBCols, int kBPitch>
__device__ void warp_matmul(Accumulator<kCols>& sums, const Fragments<T, kDepth>& a,
                            Tile<T, kBCols, kBPitch> b) {
  static_assert(kA == Major::k);
#pragma unroll
  for (int k = 0; k < kDepth; k += kWarpRows) mma_step<kB>(sums, a.words[k / kWarpRows], b, k);
}

}  // namespace lathe::cuda
