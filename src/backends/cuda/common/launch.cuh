#pragma once

#include <algorithm>
#include <type_traits>

#include "backends/cuda/common/numbers.cuh"
#include "backends/cuda/runtime/context.h"

// Kernel launches, and warp and block reductions. Blocks are one-dimensional and hold whole warps.
namespace lathe::cuda {

constexpr int kWarp = 32;
constexpr int kMaxThreads = 1024;
constexpr unsigned kAllLanes = 0xffffffffu;

struct Grid {
  int64_t x = 1, y = 1, z = 1;
  int threads = 256;
  int64_t shared_bytes = 0;
  // Allows programmatic dependent launch (PDL). Every thread must then call pdl_wait() before it writes
  // anything or reads an activation.
  bool pdl = false;

  Grid with_pdl() const { return {x, y, z, threads, shared_bytes, true}; }
};

// An empty grid launches nothing.
template <class... Parameters>
void launch(Context& c, void (*kernel)(Parameters...), const Grid& grid,
            std::type_identity_t<Parameters>... arguments) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  // A kernel must ask for more than 48 KiB, and its static arrays count too.
  if (grid.shared_bytes > (40 << 10)) {
    // Always the same amount, so that a later launch cannot take away what a captured one needs.
    check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel),
                               cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(c.device.shared_bytes)),
          "reserving shared memory");
  }
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (grid.pdl && c.pdl_enabled && c.after_own_kernel) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
#if CUDART_VERSION >= 12080
  // Set on the launch, because on the function it would also hold for prefill and training.
  if (c.carveout > 0) {
    attributes[count].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
    attributes[count++].val.sharedMemCarveout = c.carveout;
  }
#endif
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(grid.x, grid.y, grid.z);
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = c.stream;
  config.attrs = attributes;
  config.numAttrs = count;
  check(start_kernel(config, kernel, arguments...), "starting a kernel");
  c.after_own_kernel = true;
}

// The first call of a short PDL kernel, which has nothing to do before its inputs are ready.
__device__ inline void pdl_release_and_wait() {
  pdl_release();
  pdl_wait();
}

__device__ inline int thread_index() { return static_cast<int>(threadIdx.x); }
__device__ inline int thread_count() { return static_cast<int>(blockDim.x); }
__device__ inline int lane_index() { return thread_index() % kWarp; }
__device__ inline int warp_index() { return thread_index() / kWarp; }
__device__ inline int warp_count() { return thread_count() / kWarp; }

// A matrix with a thread for each pack.
struct Packs {
  int64_t rows, cols;
  uint32_t per_row;

  Packs(int64_t rows, int64_t cols) : rows(rows), cols(cols), per_row(ceil_div(cols, kPack)) {
    require_at_most(rows * per_row * kPack, int64_t{kPack} * (UINT32_MAX - kMaxThreads), "elements at once");
  }
  Grid grid() const { return {.x = ceil_div(rows * per_row, Grid{}.threads)}; }

  struct Position {
    int64_t row, col;
    int64_t count;  // elements left in the row; 0 for a thread past the end
  };
  __device__ Position mine() const {
    const uint32_t index = blockIdx.x * blockDim.x + threadIdx.x;
    const int64_t row = index / per_row, col = int64_t{index % per_row} * kPack;
    return {row, col, row < rows ? cols - col : 0};
  }
};

struct Sum {
  static constexpr float kIdentity = 0;
  __device__ float operator()(float a, float b) const { return a + b; }
};

struct Max {
  static constexpr float kIdentity = -INFINITY;
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Over each run of kLanes lanes, all of which get the same bits.
template <class Combine = Sum, int kLanes = kWarp>
__device__ float warp_reduce(float value) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2)
    value = Combine{}(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
}

// Every thread of the block must call it, and all get the same bits.
template <class Combine = Sum, int kCount>
__device__ void block_reduce(float (&values)[kCount]) {
  __shared__ float of_warps[kCount][kWarp];
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = warp_reduce<Combine>(values[i]);
  if (warp_count() == 1) return;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (lane_index() == 0) of_warps[i][warp_index()] = values[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    values[i] =
        warp_reduce<Combine>(lane_index() < warp_count() ? of_warps[i][lane_index()] : Combine::kIdentity);
}

template <class Combine = Sum>
__device__ float block_reduce(float value) {
  float values[1] = {value};
  block_reduce<Combine>(values);
  return values[0];
}

// Calls f(col, elements left) for each of this thread's packs of a row that a block shares. Without kWide,
// no thread may have more than one.
template <bool kWide = true, class Function>
__device__ void each_own_pack(int cols, Function f) {
#pragma unroll 1
  for (int col = thread_index() * kPack; col < cols; col += thread_count() * kPack) {
    f(col, cols - col);
    if (!kWide) break;
  }
}

// A warp for each 32 packs of a row, up to a full block.
inline int threads_for_row(int64_t cols) {
  return static_cast<int>(std::clamp<int64_t>(round_up(ceil_div(cols, kPack), kWarp), kWarp, kMaxThreads));
}

}  // namespace lathe::cuda
