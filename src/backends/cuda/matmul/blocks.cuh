#pragma once

#include "backends/cuda/common/launch.cuh"
#include "quant/blocks.h"

// How kernels read int8 and int4 weights.
namespace lathe::cuda {

// Calls f with a constant that names the type.
template <class Function>
void with_blocks(DType dtype, Function f) {
  if (dtype == DType::int8) return f(std::integral_constant<DType, DType::int8>{});
  f(std::integral_constant<DType, DType::int4>{});
}

constexpr int kHalfWidth = kBlockWidth / 2;

// What a thread takes with one load: the codes of two packs, and their scale. Halves are counted along a row.
template <DType kType>
struct HalfBlock {
  static constexpr bool kBytes = kType == DType::int8;

  std::conditional_t<kBytes, uint4, uint2> codes = {};
  uint16_t scale = 0;

  __device__ void fetch(const BlockMatrix& weight, int64_t row, int half) {
    const int64_t index = 2 * row * weight.row_blocks + half;
    codes = load_streaming(reinterpret_cast<const decltype(codes)*>(weight.all_codes) + index);
    scale = weight.all_scales[index / 2];
  }

  __device__ static int column(int half, int pack) {
    return kBytes ? half * kHalfWidth + pack * kPack
                  : half / 2 * 2 * kHalfWidth + half % 2 * kPack + pack * kHalfWidth;
  }

  // A conversion from an integer would take eight times as long as these two steps, which are exact: an
  // unsigned code becomes the second byte of the float 2^15, and a multiply-add subtracts the offset.
  __device__ Floats values(int pack) const {
    uint32_t words[2];
    if constexpr (kBytes) {
      words[0] = (pack ? codes.z : codes.x) ^ 0x80808080u;
      words[1] = (pack ? codes.w : codes.y) ^ 0x80808080u;
    } else {
      words[0] = codes.x >> 4 * pack & 0x0f0f0f0fu;
      words[1] = codes.y >> 4 * pack & 0x0f0f0f0fu;
    }
    const float factor = widen_f16(scale), excess = factor * (0x1p15f + (kBytes ? 128 : 8));
    Floats result;
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      result[i] =
          fmaf(__uint_as_float(__byte_perm(words[i / 4], 0x47000000u, 0x7404 | i % 4 << 4)), factor, -excess);
    return result;
  }
};

}  // namespace lathe::cuda
