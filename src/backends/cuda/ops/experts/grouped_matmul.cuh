#pragma once

#include "backends/cuda/common/tiles.cuh"
#include "backends/cuda/matmul/block_formats.cuh"
#include "backends/cuda/matmul/blocks.cuh"
#include "backends/cuda/ops/attention/cache.cuh"

// The matmuls of all the experts of a layer, in one launch. Only the device knows how many rows each has.
namespace lathe::cuda {

// One matrix for each expert, in any type: its part of a stack of weights, or its routed rows.
struct ExpertMatrices {
  void* data = nullptr;
  int64_t stride = 0;
  int cols = 0;
  DType dtype = DType::f32;
  // Of a stack: each expert has `rows`, and its row i is row expert * start + i * step.
  int rows = 0, start = 0, step = 0;
  const uint16_t* scales = nullptr;  // of int8 and int4
  SegmentRows blocks = {};           // of DType::blocks
  // Of routed rows, which have `bounds`. With a `top`, the tensor has a row for each token.
  const int32_t *bounds = nullptr, *slots = nullptr;
  int top = 0;
  const float* gates = nullptr;  // rows are read times these

  __device__ int row_count(int expert) const { return bounds ? bounds[expert + 1] - bounds[expert] : rows; }

  __device__ int64_t row_of(int expert, int i) const {
    if (!bounds) return int64_t{expert} * start + int64_t{i} * step;
    return top > 0 ? slots[bounds[expert] + i] / top : bounds[expert] + i;
  }

  // Zeros outside the matrix. It holds T, f32 or integers, and `col` is a multiple of kPack.
  template <class T>
  __device__ Floats read(int expert, int i, int col) const {
    Floats values;
    if (i >= row_count(expert) || col >= cols) return values;
    if (blocks.first) return blocks.read(row_of(expert, i), col);
    const int64_t index = row_of(expert, i) * stride + col;
    if (scales) {
      const uint8_t* codes = static_cast<const uint8_t*>(data) + index / kBlockWidth * code_bytes(dtype);
      const float scale = widen_f16(scales[index / kBlockWidth]);
#pragma unroll
      for (int j = 0; j < kPack; ++j)
        values[j] = scale * static_cast<float>(code_at(dtype, codes, col % kBlockWidth + j));
      return values;
    }
    values = dtype == DType::f32 ? load(static_cast<const float*>(data) + index, cols - col)
                                 : load(static_cast<const T*>(data) + index, cols - col);
    const float gate = gates ? gates[slots[bounds[expert] + i]] : 1;
#pragma unroll
    for (int j = 0; j < kPack; ++j) values[j] *= gate;
    return values;
  }

  template <class T>
  __device__ void write(int64_t row, int col, float value, bool accumulate) const {
    if (dtype == DType::f32) {
      float& to = static_cast<float*>(data)[row * stride + col];
      to = accumulate ? to + value : value;
    } else {
      T& to = static_cast<T*>(data)[row * stride + col];
      to = narrow<T>(accumulate ? widen(to) + value : value);
    }
  }
};

// For each expert, result = scale * a * b + bias, or += with `accumulate`.
struct GroupedMatmul {
  ExpertMatrices result, a, b;
  bool accumulate = false;
  float scale = 1;
  const float* bias = nullptr;  // [experts, result.cols]
};

constexpr int kGroupedSide = 64, kGroupedThreads = kGroupedSide / kWarpRows * kWarp;

template <class T>
using GroupedTile = Tile<T, kGroupedSide>;

// Fills a tile from `first` on along the result, and from `k` on along the sum.
template <Major kMajor, class T>
__device__ void fill_grouped(GroupedTile<T> tile, const ExpertMatrices& from, int expert, int first, int k) {
  constexpr int kRowPacks = kGroupedSide / kPack;
#pragma unroll
  for (int done = 0; done < kGroupedSide * kRowPacks; done += kGroupedThreads) {
    const int row = (done + thread_index()) / kRowPacks, col = thread_index() % kRowPacks * kPack;
    store(tile.at(row, col), kPack,
          kMajor == Major::k ? from.read<T>(expert, first + row, k + col)
                             : from.read<T>(expert, k + row, first + col));
  }
}

// A block makes one tile of one expert's result. With Major::k for `a`, the result has routed rows, and
// expert e starts at tile (bounds[e] - bounds[0]) / kGroupedSide + e: enough tiles, and at most one too many.
// With Major::mn the sum runs over the routed rows, in order, and blockIdx.z is the expert.
template <class T, Major kA, Major kB>
__global__ void __launch_bounds__(kGroupedThreads)
    grouped_matmul_kernel(const __grid_constant__ GroupedMatmul p, int experts) {
  int expert = static_cast<int>(blockIdx.z), tile = static_cast<int>(blockIdx.x);
  if constexpr (kA == Major::k) {
    const auto start = [&](int e) { return (p.result.bounds[e] - p.result.bounds[0]) / kGroupedSide + e; };
    expert = last_at_or_before(tile, experts, start);
    tile -= start(expert);
  }
  const int first_row = tile * kGroupedSide, first_col = static_cast<int>(blockIdx.y) * kGroupedSide;
  const int rows = p.result.row_count(expert), depth = kA == Major::k ? p.a.cols : p.a.row_count(expert);
  if (first_row >= rows || depth == 0) return;

  std::byte* next = shared_memory();
  const auto a = GroupedTile<T>::take(next, kGroupedSide), b = GroupedTile<T>::take(next, kGroupedSide);
  const int own = warp_index() * kWarpRows;
  Accumulator<kGroupedSide> sums;
#pragma unroll 1
  for (int k = 0; k < depth; k += kGroupedSide) {
    __syncthreads();
    fill_grouped<kA>(a, p.a, expert, first_row, k);
    fill_grouped<kB>(b, p.b, expert, first_col, k);
    __syncthreads();
    if (first_row + own < rows)
      warp_matmul<kGroupedSide, kA, kB>(sums, kA == Major::k ? a.from(own) : a.from(0, own), b);
  }
  sums.each([&](int half, int col, float& sum) {
    const int i = first_row + own + Accumulator<kGroupedSide>::row(half), j = first_col + col;
    if (i >= rows || j >= p.result.cols) return;
    const float bias = p.bias ? p.bias[int64_t{expert} * p.result.cols + j] : 0;
    p.result.write<T>(p.result.row_of(expert, i), j, p.scale * sum + bias, p.accumulate);
  });
}

// Operands are rounded to `type`.
template <Major kA, Major kB>
void grouped_matmul(const GroupedMatmul& p, int64_t experts, int64_t routed_rows, DType type, Context& c) {
  with_type(type, [&]<class T>(T) {
    const Grid grid{
        .x = kA == Major::k ? routed_rows / kGroupedSide + experts : ceil_div(p.result.rows, kGroupedSide),
        .y = ceil_div(p.result.cols, kGroupedSide),
        .z = kA == Major::k ? 1 : experts,
        .threads = kGroupedThreads,
        .shared_bytes = 2 * GroupedTile<T>::bytes(kGroupedSide)};
    launch(c, grouped_matmul_kernel<T, kA, kB>, grid, p, experts);
  });
}

}  // namespace lathe::cuda
