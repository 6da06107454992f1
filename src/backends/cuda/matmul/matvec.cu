#include "backends/cuda/matmul/matvec.h"

#include "backends/cuda/matmul/matvec_job.cuh"
#include "backends/cuda/ops/activation.cuh"
#include "backends/cuda/ops/norm.cuh"

namespace lathe::cuda {
namespace {

constexpr int kMatvecWarps = 8;
// Two blocks of a matvec share an SM with one block of the next, which is already prefetching its weights.
constexpr int kBlocksPerSm = 2;

// Every block keeps its own copy of x, normalised if need be.
template <class T>
__device__ void stage_input(const MatvecJob<T>& job, T* staged) {
  constexpr int kVector = 16 / sizeof(T);
  for (int row = 0; row < job.rows; ++row) {
    for (int col = thread_index() * kVector; col < job.depth; col += thread_count() * kVector)
      cp_async(staged + row * job.depth + col, job.x.at(row, col));
  }
  cp_async_wait();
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

// The epilogue. It rounds wherever the separate ops would have stored, so that fusing them changes little.
template <class T>
__device__ void epilogue(const MatvecJob<T>& job, int row, int pair, T* slot, float (&values)[2]) {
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
__global__ void __launch_bounds__(kMatvecWarps* kWarp, kBlocksPerSm + 1)
    matvec_kernel(const __grid_constant__ MatvecJob<T> job) {
  // Weights and indices are not written during a step, so they are fetched while earlier kernels still run.
  const int step = static_cast<int>(gridDim.x) * kMatvecWarps, row = lane_index();
  int pair = static_cast<int>(blockIdx.x) * kMatvecWarps + warp_index();
  Batch batch;
  if (pair < job.pairs) batch.fetch(job, pair, 0);
  if (job.norm_weight && blockIdx.x == 0)
    each_own_pack(job.depth, [&](int col, int) { prefetch_to_l2(job.norm_weight.at(0, col)); });
  T* slot = job.cache.memory && row < job.rows ? job.cache.slot_of_row(row) : nullptr;
  pdl_wait();
  // Only now, or a whole step's kernels would occupy the SMs just to wait.
  pdl_release();

  T* x = reinterpret_cast<T*>(shared_memory());
  stage_input(job, x);
  for (; pair < job.pairs; pair += step) {
    float sums[kMaxRows][2] = {};
    // First, so that its loads wait together with the weight's.
    if (job.update.count > 0) {
#pragma unroll
      for (int which = 0; which < 2; ++which)
        job.update.add_terms(job.rows, job.output_of(pair, which), which, sums);
    }
    for (int start = 0; start < job.depth; start += batch.kSpan) {
      batch.accumulate(job, x, start, sums);
      const bool last = start + batch.kSpan >= job.depth;
      if (!last || pair + step < job.pairs)
        batch.fetch(job, last ? pair + step : pair, last ? 0 : start + batch.kSpan);
    }
    float values[2] = {};
#pragma unroll
    for (int r = 0; r < kMaxRows; ++r) {
      if (r >= job.rows) break;
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        const float sum = warp_reduce(sums[r][which]);
        if (r == row) values[which] = sum;
      }
    }
    if (row < job.rows) epilogue(job, row, pair, slot, values);
  }
}

}  // namespace

bool suits_matvec(const Tensor& x, const Tensor& weight, const Device& device) {
  if (weight.formats || (is_quantized(weight.dtype) && x.dtype == DType::f32)) return false;
  return x.rows <= kMaxRows && x.cols % kPack == 0 && has_aligned_rows(x) && has_aligned_rows(weight) &&
         x.size() * size_of(x.dtype) <= device.shared_bytes / kBlocksPerSm;
}

bool suits_matvec(const MatvecArgs& p, const Device& device) {
  if (!suits_matvec(p.x, p.weight, device)) return false;
  return p.lora.slices.empty() ||
         (!p.lora.dropout && std::ssize(p.lora.slices) <= kMaxLoraSlices && has_aligned_rows(p.lora_a) &&
          4 * p.x.rows * p.lora_a.rows <= Context::kScratchBytes);
}

int64_t matvec_shared_bytes_per_sm(const Tensor& x) {
  constexpr int64_t kStaticAndReserved = 2 << 10;
  return (kBlocksPerSm + 1) * (x.size() * size_of(x.dtype) + kStaticAndReserved);
}

void matvec(const MatvecArgs& args, Context& c) {
  // Not in the arena, where LinearOp's `low` may lie over the input of a fused norm.
  const Tensor low = Tensor::dense(c.scratch, args.x.rows, args.lora_a.rows);
  if (!args.lora.slices.empty()) {
    matvec({.x = args.x,
            .weight = args.lora_a,
            .y = low,
            .norm = args.norm,
            .norm_weight = args.norm_weight,
            .norm_bias = args.norm_bias},
           c);
  }
  with_type(args.x.dtype, [&]<class T>(T) {
    const MatvecJob<T> job(args, low);
    // All blocks run at once, and take the same number of iterations.
    const int64_t iterations = ceil_div(job.pairs, kMatvecWarps * kBlocksPerSm * c.device.sm_count);
    const Grid grid{.x = ceil_div(job.pairs, kMatvecWarps * iterations),
                    .threads = kMatvecWarps * kWarp,
                    .shared_bytes = args.x.size() * size_of(args.x.dtype),
                    .pdl = true};
    if (!is_quantized(args.weight.dtype)) return launch(c, matvec_kernel<T, WeightBatch<T>>, grid, job);
    if constexpr (sizeof(T) == 2) {
      with_blocks(args.weight.dtype, [&]<class Type>(Type) {
        launch(c, matvec_kernel<T, BlockBatch<T, Type::value>>, grid, job);
      });
    }
  });
}

}  // namespace lathe::cuda
