#pragma once

#include "backends/cuda/common/launch.cuh"
#include "ops/fp8.h"

// Per-tensor current scaling needs the largest magnitude (amax) before any element is cast. So a cast is two
// kernels: one finds the amax, and one writes the codes and their transpose. Both take their values from a
// source, which may compute them, so that a tensor that only FP8 matmuls read never exists in bf16.
//
// source.get(row, col, values) gives a pack of each of the tensor's parts, which lie side by side. Rows are
// aligned and hold whole packs.
namespace lathe::cuda {

template <class T>
struct StoredSource {
  static constexpr int kMaxParts = 1;

  View<T> x;

  __device__ void get(int64_t row, int col, Floats (&values)[1]) const {
    values[0] = load_aligned(x.at(row, col)).widened();
  }
};

__device__ inline float amax_with(float amax, const Floats& values) {
#pragma unroll
  for (int i = 0; i < kPack; ++i) amax = fmaxf(amax, fabsf(values[i]));
  return amax;
}

// Every thread of the block must call it. Non-negative floats are ordered like their bits.
__device__ inline void update_amax(float own, uint32_t* amax) {
  own = block_reduce<Max>(own);
  if (thread_index() == 0) atomicMax(amax, __float_as_uint(own));
}

// It also stores the values, if `kept` is present.
template <class Source>
__global__ void amax_kernel(Packs packs, int parts, Source source, View<Bf16> kept, uint32_t* amax) {
  const Packs::Position p = packs.mine();
  Floats values[Source::kMaxParts];
  if (p.count > 0) source.get(p.row, static_cast<int>(p.col), values);
  float own = 0;
#pragma unroll
  for (int part = 0; part < Source::kMaxParts; ++part) {
    if (part >= parts) break;
    own = amax_with(own, values[part]);
    if (kept && p.count > 0) store(kept.at(p.row, part * packs.cols + p.col), kPack, values[part]);
  }
  update_amax(own, amax);
}

// A block writes 64 bytes in a row of the cast, and 128 in a row of the transpose. A thread takes four rows
// of one pack, so that it holds whole words of both.
constexpr int kCastRows = 128, kCastCols = 64, kCastThreads = kCastRows / 4 * kCastCols / kPack;
using CastTile = uint32_t[kCastCols][kCastRows / 4 + 1];

struct CastTarget {
  View<uint8_t> cast, transposed;
  float* scale;
  DType format;
  int64_t rows;
  int cols, parts;  // columns of one part
};

template <class Source>
__global__ void __launch_bounds__(kCastThreads)
    cast_kernel(Source source, CastTarget to, const uint32_t* amax) {
  const Fp8Scale scale(to.format, rounded<Bf16>(__uint_as_float(*amax)));
  if (thread_index() == 0 && blockIdx.x == 0 && blockIdx.y == 0) *to.scale = scale.to_values;
  const int64_t first_row = int64_t{blockIdx.y} * kCastRows, row = first_row + thread_index() / 8 * 4;
  const int first_col = static_cast<int>(blockIdx.x) * kCastCols, own_col = thread_index() % 8 * kPack;
  const int col = first_col + own_col;

  uint32_t words[Source::kMaxParts][4][2];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    // Past the edge it reads something else rather than branch, so that all the loads are in flight together.
    Floats values[Source::kMaxParts];
    source.get(row + i < to.rows ? row + i : 0, col < to.cols ? col : 0, values);
#pragma unroll
    for (int part = 0; part < Source::kMaxParts; ++part) {
      Floats& v = values[part];
#pragma unroll
      for (int j = 0; j < kPack; ++j) v[j] = row + i < to.rows ? rounded<Bf16>(v[j]) * scale.to_codes : 0;
#pragma unroll
      for (int j = 0; j < kPack; j += 4) {
        words[part][i][j / 4] = narrow_to_fp8(to.format == DType::e4m3, v[j], v[j + 1]) |
                                narrow_to_fp8(to.format == DType::e4m3, v[j + 2], v[j + 3]) << 16;
      }
    }
  }

  CastTile& tile = *reinterpret_cast<CastTile*>(shared_memory());
#pragma unroll
  for (int part = 0; part < Source::kMaxParts; ++part) {
    if (part >= to.parts) break;
    const auto& own = words[part];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (to.cast && row + i < to.rows && col < to.cols)
        *reinterpret_cast<uint2*>(to.cast.at(row + i, part * to.cols + col)) = uint2{own[i][0], own[i][1]};
    }
    if (!to.transposed) continue;
    if (part > 0) __syncthreads();
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
      const uint32_t bytes = j % 4 * 0x11 + 0x40;
      tile[own_col + j][thread_index() / 8] =
          __byte_perm(__byte_perm(own[0][j / 4], own[1][j / 4], bytes),
                      __byte_perm(own[2][j / 4], own[3][j / 4], bytes), 0x5410);
    }
    __syncthreads();
    for (int line = thread_index() / 8; line < kCastCols; line += kCastThreads / 8) {
      const int word = thread_index() % 8 * 4;
      if (first_col + line >= to.cols || first_row + 4 * word >= to.rows) continue;
      *reinterpret_cast<uint4*>(to.transposed.at(part * to.cols + first_col + line, first_row + 4 * word)) =
          uint4{tile[line][word], tile[line][word + 1], tile[line][word + 2], tile[line][word + 3]};
    }
  }
}

// The steps of casting one tensor. The amax lies at the start of the context's scratch.
class Caster {
 public:
  Caster(const Tensor& shape, const Fp8<Tensor>& y, Context& c, int parts = 1);

  uint32_t* amax() const { return static_cast<uint32_t*>(c_.scratch); }

  template <class Source>
  void find_amax(const Source& source, const Tensor& kept = {}) const {
    const Packs packs(to_.rows, to_.cols);
    launch(c_, amax_kernel<Source>, packs.grid(), packs, to_.parts, source, kept, amax());
  }

  template <class Source>
  void cast(const Source& source) const {
    const Grid grid{ceil_div(to_.cols, kCastCols), ceil_div(to_.rows, kCastRows), 1, kCastThreads,
                    sizeof(CastTile)};
    launch(c_, cast_kernel<Source>, grid, source, to_, amax());
  }
  void cast_stored(const Tensor& x) const;

  // Both steps, for a source that computes `result`.
  template <class Source>
  void produce(const Source& source, const Tensor& result, bool keeps_result) const {
    find_amax(source, keeps_result ? result : Tensor{});
    keeps_result ? cast_stored(result) : cast(source);
  }

 private:
  CastTarget to_;
  Context& c_;
};

}  // namespace lathe::cuda
