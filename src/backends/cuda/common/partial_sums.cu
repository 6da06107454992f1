#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/ops/kernels.h"

namespace lathe::cuda {
namespace {

constexpr int kRowsPerPart = 128;

// A lane for each element of `to`; the warps divide its partial sums.
template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    sum_partials_kernel(View<float> partials, int parts, int64_t count, int64_t cols, Write write,
                        View<T> to) {
  __shared__ float of_warps[kMaxThreads];
  const int64_t element = int64_t{blockIdx.x} * kWarp + lane_index();
  float sum = 0;
  if (element < count) {
#pragma unroll 8
    for (int part = warp_index(); part < parts; part += warp_count()) sum += *partials.at(part, element);
  }
  of_warps[thread_index()] = sum;
  __syncthreads();
  if (warp_index() != 0 || element >= count) return;
  for (int warp = 1; warp < warp_count(); ++warp) sum += of_warps[warp * kWarp + lane_index()];
  T* result = to.at(element / cols, element % cols);
  *result = narrow<T>(write == Write::add ? widen(*result) + sum : sum);
}

// A block sums kRowsPerPart rows of 256 columns, with a lane for each pack.
template <class T>
__global__ void row_sum_kernel(View<T> x, int64_t rows, int cols, View<float> partials) {
  constexpr int kWarps = 8, kBatch = 4;
  __shared__ float of_warps[kWarps][kWarp * kPack];
  const int first_col = static_cast<int>(blockIdx.y) * kWarp * kPack, col = first_col + lane_index() * kPack;
  Floats sum;
  for (int step = warp_index() * kBatch; step < kRowsPerPart; step += kWarps * kBatch) {
    const int64_t row = int64_t{blockIdx.x} * kRowsPerPart + step;
    Pack<T> batch[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k)
      batch[k] = load_pack(x.at(row + k, col), row + k < rows ? cols - col : 0);
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const Floats values = batch[k].widened();
#pragma unroll
      for (int i = 0; i < kPack; ++i) sum[i] += values[i];
    }
  }
#pragma unroll
  for (int i = 0; i < kPack; ++i) of_warps[warp_index()][lane_index() * kPack + i] = sum[i];
  __syncthreads();
  float total = 0;
  for (const auto& of_warp : of_warps) total += of_warp[thread_index()];
  if (first_col + thread_index() < cols) *partials.at(blockIdx.x, first_col + thread_index()) = total;
}

}  // namespace

void sum_partials(const Tensor& partials, const Tensor& to, Write write, Context& c) {
  // About 16 parts a thread keep enough loads in flight.
  const Grid grid{.x = ceil_div(to.size(), kWarp),
                  .threads = kWarp * static_cast<int>(std::clamp<int64_t>(partials.rows / 16, 2, kWarp))};
  with_type(to.dtype, [&]<class T>(T) {
    launch(c, sum_partials_kernel<T>, grid, partials, partials.rows, to.size(), to.cols, write, to);
  });
}

int64_t row_sum_parts(int64_t rows) { return ceil_div(rows, kRowsPerPart); }

void add_row_sum(const Tensor& x, const Tensor& partials, const Tensor& to, Context& c) {
  const Grid grid{.x = partials.rows, .y = ceil_div(x.cols, kWarp * kPack), .threads = kWarp * kPack};
  with_type(x.dtype, [&]<class T>(T) { launch(c, row_sum_kernel<T>, grid, x, x.rows, x.cols, partials); });
  sum_partials(partials, to, Write::add, c);
}

}  // namespace lathe::cuda
