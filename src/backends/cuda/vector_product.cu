#include "backends/cuda/vector_product.h"

#include "backends/cuda/activation.cuh"
#include "backends/cuda/blocks.cuh"
#include "backends/cuda/cache.cuh"
#include "backends/cuda/norm.cuh"

namespace lathe::cuda {
namespace {

// With more rows the multiplying would take longer than the reading, and cuBLASLt's tensor cores do better.
constexpr int kMostRows = 4;
constexpr int kProductWarps = 8;
// Two blocks of a product share a processor with one of the next, which is already fetching its weights.
constexpr int kBlocksPerProcessor = 2;

template <class T>
struct VectorJob {
  View<T> x, weight;
  BlockMatrix blocks;  // the weight, if it is int8 or int4
  View<float> bias;
  Output<T> y;
  int rows, depth, outputs;

  NormOp norm;
  View<float> norm_gain, norm_bias;
  View<T> residual;
  bool activated;
  ActivationOp activation;
  View<float> rope_table;
  Cache<T> cache;
  int first_key, first_value;  // columns

  // A warp computes two outputs, `gap` apart, so that it holds both of a rotated or gated pair.
  int gap, pairs;

  explicit VectorJob(const VectorProduct& p)
      : x(p.x),
        weight(p.weight),
        blocks(p.weight),
        bias(p.bias),
        y(p.y),
        rows(static_cast<int>(p.x.rows)),
        depth(static_cast<int>(p.x.cols)),
        outputs(static_cast<int>(p.weight.rows)),
        norm(p.norm),
        norm_gain(p.norm_gain),
        norm_bias(p.norm_bias),
        residual(p.residual),
        activated(p.activation.has_value()),
        activation(p.activation.value_or(ActivationOp{})),
        rope_table(p.rope_table),
        cache(p.heads, p.cached),
        first_key(static_cast<int>(p.heads.key_column(0))),
        first_value(static_cast<int>(p.heads.value_column(0))),
        gap(activation.gated ? outputs / 2
            : p.rope_table   ? static_cast<int>(p.heads.width) / 2
                             : 1),
        pairs((outputs + 1) / 2) {}

  __device__ int first_of(int pair) const { return pair / gap * 2 * gap + pair % gap; }
  __device__ int output_of(int pair, int which) const {
    return min(first_of(pair) + which * gap, outputs - 1);
  }

  // Adds the products of one pack of a pair's two weight rows, at column `col` of the staged input.
  __device__ void add_terms(const T* staged, int col, const Floats& first, const Floats& second,
                            float (&sums)[kMostRows][2]) const {
#pragma unroll
    for (int row = 0; row < kMostRows; ++row) {
      if (row >= rows) break;
      const Floats values = load_aligned(staged + row * depth + col).widened();
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        sums[row][0] += first[i] * values[i];
        sums[row][1] += second[i] * values[i];
      }
    }
  }
};

// 128 bytes of two weight rows for each lane. With 8 to 16 warps on a processor, 32 to 64 KiB are on their
// way, where its share of an H100's bandwidth times the latency is about 16 KiB.
template <class T>
struct WeightBatch {
  static constexpr int kPacks = 4 / Pack<T>::kVectors;
  static constexpr int kStep = kWarp * kPack, kSpan = kPacks * kStep;

  Pack<T> packs[kPacks][2];

  __device__ void fetch(const VectorJob<T>& job, int pair, int start) {
    const int col = start + lane_index() * kPack;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const T* from = job.weight.at(job.output_of(pair, which), col);
#pragma unroll
      for (int k = 0; k < kPacks; ++k) {
        if (col + k * kStep >= job.depth) continue;
#pragma unroll
        for (int i = 0; i < Pack<T>::kVectors; ++i)
          packs[k][which].set_vector(i, load_streaming(reinterpret_cast<const uint4*>(from + k * kStep) + i));
      }
    }
  }

  __device__ void accumulate(const VectorJob<T>& job, const T* x, int start,
                             float (&sums)[kMostRows][2]) const {
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      const int col = start + lane_index() * kPack + k * kStep;
      if (col < job.depth) job.add_terms(x, col, packs[k][0].widened(), packs[k][1].widened(), sums);
    }
  }
};

// The same for int8 and int4, with 64 bytes for each lane, as their scales need registers too.
template <class T, DType kType>
struct BlockBatch {
  static constexpr int kHalves = kType == DType::int8 ? 2 : 4, kSpan = kHalves * kWarp * kHalfWidth;

  HalfBlock<kType> halves[kHalves][2];

  __device__ static int half_at(int start, int k) { return start / kHalfWidth + k * kWarp + lane_index(); }

  __device__ void fetch(const VectorJob<T>& job, int pair, int start) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int output = job.output_of(pair, which);
#pragma unroll
      for (int k = 0; k < kHalves; ++k) {
        if (half_at(start, k) * kHalfWidth < job.depth)
          halves[k][which].fetch(job.blocks, output, half_at(start, k));
      }
    }
  }

  __device__ void accumulate(const VectorJob<T>& job, const T* x, int start,
                             float (&sums)[kMostRows][2]) const {
#pragma unroll
    for (int k = 0; k < kHalves; ++k) {
      if (half_at(start, k) * kHalfWidth >= job.depth) continue;
#pragma unroll
      for (int pack = 0; pack < 2; ++pack) {
        job.add_terms(x, HalfBlock<kType>::column(half_at(start, k), pack), halves[k][0].values(pack),
                      halves[k][1].values(pack), sums);
      }
    }
  }
};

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
  if (!job.norm_gain) return;
  for (int row = 0; row < job.rows; ++row) {
    T* x = staged + row * job.depth;
    normalise_row<true>(
        job.norm, job.depth, [&](int col) { return load_aligned(x + col).widened(); }, job.norm_gain.data,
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
  if (job.norm_gain && blockIdx.x == 0)
    each_own_pack(job.depth, [&](int col, int) { prefetch_to_l2(job.norm_gain.at(0, col)); });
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
