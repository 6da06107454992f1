#pragma once

#include "backends/cuda/matmul/blocks.cuh"
#include "backends/cuda/matmul/matvec.h"
#include "backends/cuda/ops/attention/cache.cuh"
#include "backends/cuda/ops/lora.h"

// MatvecArgs as its kernel sees it, and how a warp reads each kind of weight.
namespace lathe::cuda {

// With more rows it would be compute-bound, and cuBLASLt's tensor cores do better.
constexpr int kMaxRows = 4;

// LoRA's expand step, as terms of a warp's sums.
template <class T>
struct LowRankUpdate {
  struct Slice {
    int column, width, b_column;
    float scale;
  };

  int count = 0, rank;
  Slice slices[kMaxLoraSlices] = {};
  View<float> low;  // x * lora_a^T, not yet scaled
  View<T> lora_b;

  LowRankUpdate(const MatvecArgs& p, const Tensor& low)
      : rank(static_cast<int>(p.lora.rank)), low(low), lora_b(p.lora_b) {
    for (const LoraSlice& slice : p.lora.slices) {
      slices[count++] = {static_cast<int>(slice.column), static_cast<int>(slice.width),
                         static_cast<int>(slice.b_column), slice.scale};
    }
  }

  // The lanes divide the ranks among them.
  __device__ void add_terms(int rows, int output, int which, float (&sums)[kMaxRows][2]) const {
#pragma unroll 1
    for (int s = 0; s < count; ++s) {
      const int col = output - slices[s].column;
      if (col < 0 || col >= slices[s].width) continue;
#pragma unroll 1
      for (int r = lane_index(); r < rank; r += kWarp) {
        const float weight = slices[s].scale * widen(*lora_b.at(r, slices[s].b_column + col));
#pragma unroll
        for (int row = 0; row < kMaxRows; ++row) {
          if (row < rows) sums[row][which] += weight * *low.at(row, s * rank + r);
        }
      }
    }
  }
};

template <class T>
struct MatvecJob {
  View<T> x, weight;
  BlockMatrix blocks;  // the weight, if it is int8 or int4
  View<float> bias;
  Output<T> y;
  int rows, depth, outputs;
  LowRankUpdate<T> update;

  NormOp norm;
  View<float> norm_weight, norm_bias;
  View<T> residual;
  bool activated;
  ActivationOp activation;
  View<float> rope_table;
  PagedKvCache<T> cache;
  int first_key, first_value;  // columns

  // A warp computes two outputs, `gap` apart, so that it holds both of a rotated or gated pair.
  int gap, pairs;

  MatvecJob(const MatvecArgs& p, const Tensor& low)
      : x(p.x),
        weight(p.weight),
        blocks(p.weight),
        bias(p.bias),
        y(p.y),
        rows(static_cast<int>(p.x.rows)),
        depth(static_cast<int>(p.x.cols)),
        outputs(static_cast<int>(p.weight.rows)),
        update(p, low),
        norm(p.norm),
        norm_weight(p.norm_weight),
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
                            float (&sums)[kMaxRows][2]) const {
#pragma unroll
    for (int row = 0; row < kMaxRows; ++row) {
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

// 128 bytes of two weight rows for each lane. With 8 to 16 warps on an SM, 32 to 64 KiB are in flight. An
// H100 needs about 16 KiB for each SM to reach its bandwidth (bandwidth times latency).
template <class T>
struct WeightBatch {
  static constexpr int kPacks = 4 / Pack<T>::kVectors;
  static constexpr int kStep = kWarp * kPack, kSpan = kPacks * kStep;

  Pack<T> packs[kPacks][2];

  __device__ void fetch(const MatvecJob<T>& job, int pair, int start) {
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

  __device__ void accumulate(const MatvecJob<T>& job, const T* x, int start,
                             float (&sums)[kMaxRows][2]) const {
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

  __device__ void fetch(const MatvecJob<T>& job, int pair, int start) {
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

  __device__ void accumulate(const MatvecJob<T>& job, const T* x, int start,
                             float (&sums)[kMaxRows][2]) const {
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

}  // namespace lathe::cuda
