#include "backends/cuda/matmul/matvec.h"

#include "backends/cuda/matmul/matvec_job.cuh"
#include "backends/cuda/ops/activation.cuh"
#include "backends/cuda/ops/norm.cuh"

namespace lathe::cuda {
namespace {

constexpr int kProductWarps = 8;
// Two blocks of a product share a processor with one of the next, which is already fetching its weights.
constexpr int kBlocksPerProcessor = 2;

// Every block keeps its own copy of x, normalised if need be.
template <class T>
__device__ void stage_input(const VectorJob<T>& job, T* staged) {
  constexpr int kVector = 16 / sizeof(T);
  for (int row = 0; row < job.rows; ++row) {
    for (int col = thread_index() * kVector; col < job.depth; col += thread_count() * kVector)
      copy_async(staged + row * job.depth + col, job.x.at(row, col));
  }
  await_copies();
  __syncthreads();
  if (!job.norm_weight) return;
  for (int row = 0; row < job.rows; ++row) {
    T* x = staged + row * job.depth;
    normalise_row<true>(
        job.norm, job.depth, [&](int col) { return load_aligned(x + col).widened(); }, job.norm_weight.data,
        job.norm_bias.data, [&](int col, int count, const Floats& y) { store(x + col, count, y); });
  }
  __syncthreads();
}

// Rounds wherever the separate ops would have stored, so that folding them in changes little.
template <class T>
__device__ void finish_pair(const VectorJob<T>& job, int row, int pair, T* slot, float (&values)[2]) {
  const int first = job.first_of(pair), cols[2] = {first, job.output_of(pair, 1)};
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    if (job.bias) values[which] += *job.bias.at(0, cols[which]);
    if (!job.y.wide_view) values[which] = rounded<T>(values[which]);
    if (job.residual) values[which] += widen(*job.residual.at(row, cols[which]));
  }
  if (job.activated) {
    values[0] = evaluate(job.activation.function, values[0]).value;
    if (job.activation.gated) return job.y.set(row, first, values[0] * values[1]);
    values[1] = evaluate(job.activation.function, values[1]).value;
  }
  if (job.rope_table && first < job.first_value) {
    const float cosine = *job.rope_table.at(row, pair % job.gap);
    const float sine = *job.rope_table.at(row, job.gap + pair % job.gap), a = values[0], b = values[1];
    values[0] = a * cosine - b * sine;
    values[1] = b * cosine + a * sine;
  }
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    job.y.set(row, cols[which], values[which]);
    const int cached = cols[which] - job.first_key;
    if (slot && cached >= 0)
      job.cache.head(slot, cached / job.cache.width)[cached % job.cache.width] = narrow<T>(values[which]);
  }
}

template <class T, class Batch>
__global__ void __launch_bounds__(kProductWarps* kWarp, kBlocksPerProcessor + 1)
    vector_product_kernel(const __grid_constant__ VectorJob<T> job) {
  // Weights and indices are not written during a step, so they are fetched while earlier kernels still run.
  const int step = static_cast<int>(gridDim.x) * kProductWarps, row = lane_index();
  int pair = static_cast<int>(blockIdx.x) * kProductWarps + warp_index();
  Batch batch;
  if (pair < job.pairs) batch.fetch(job, pair, 0);
  if (job.norm_weight && blockIdx.x == 0)
    each_own_pack(job.depth, [&](int col, int) { prefetch_to_l2(job.norm_weight.at(0, col)); });
  T* slot = job.cache.memory && row < job.rows ? job.cache.slot_of_row(row) : nullptr;
  await_earlier_kernels();
  // Only now, or a whole step's kernels would crowd in to wait.
  release_next_kernel();

  T* x = reinterpret_cast<T*>(shared_memory());
  stage_input(job, x);
  for (; pair < job.pairs; pair += step) {
    float sums[kMostRows][2] = {};
    for (int start = 0; start < job.depth; start += batch.kSpan) {
      batch.accumulate(job, x, start, sums);
      const bool last = start + batch.kSpan >= job.depth;
      if (!last || pair + step < job.pairs)
        batch.fetch(job, last ? pair + step : pair, last ? 0 : start + batch.kSpan);
    }
    float values[2] = {};
#pragma unroll
    for (int r = 0; r < kMostRows; ++r) {
      if (r >= job.rows) break;
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        const float sum = warp_reduce(sums[r][which]);
        if (r == row) values[which] = sum;
      }
    }
    if (row < job.rows) finish_pair(job, row, pair, slot, values);
  }
}

}  // namespace

bool suits_vector_product(const Tensor& x, const Tensor& weight, const Device& device) {
  if (is_quantized(weight.dtype) && x.dtype == DType::f32) return false;
  return x.rows <= kMostRows && x.cols % kPack == 0 && has_aligned_rows(x) && has_aligned_rows(weight) &&
         x.size() * size_of(x.dtype) <= device.shared_bytes / kBlocksPerProcessor;
}

void multiply(const VectorProduct& product, Context& c) {
  with_type(product.x.dtype, [&]<class T>(T) {
    const VectorJob<T> job(product);
    // All blocks run at once, and take the same number of turns.
    const int64_t turns = ceil_div(job.pairs, kProductWarps * kBlocksPerProcessor * c.device.processors);
    const Grid grid{.x = ceil_div(job.pairs, kProductWarps * turns),
                    .threads = kProductWarps * kWarp,
                    .shared_bytes = product.x.size() * size_of(product.x.dtype),
                    .awaits = true};
    if (!is_quantized(product.weight.dtype))
      return launch(c, vector_product_kernel<T, WeightBatch<T>>, grid, job);
    if constexpr (sizeof(T) == 2) {
      with_blocks(product.weight.dtype, [&]<class Type>(Type) {
        launch(c, vector_product_kernel<T, BlockBatch<T, Type::value>>, grid, job);
      });
    }
  });
}

}  // namespace lathe::cuda
