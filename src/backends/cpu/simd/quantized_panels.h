#pragma once

#include "backends/cpu/matmul/quantized_kernels.h"
#include "backends/cpu/simd/integer.h"

// The operands of the int8 and int4 matmuls.
namespace lathe::cpu {
namespace {

constexpr int kVectors = 2;
constexpr int kPanelRows = kVectors * kLanes;
static_assert(kWidestQuantizedPanel % kPanelRows == 0);

// One block of a panel.
template <DType kType>
struct PanelBlock {
  static constexpr int kWords = code_bytes(kType) / 4;

  uint16_t scales[kVectors][kLanes];
  uint32_t words[kWords][kVectors][kLanes];
};

void quantize_inputs(DType type, const float* x, int64_t blocks, InputBlock* to) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  for (; blocks > 0; --blocks, x += kBlockWidth, ++to) {
    Vec magnitudes{}, codes{};
    for (int i = 0; i < kBlockWidth; i += kLanes)
      magnitudes = max(magnitudes, as_floats(load<Bits>(x + i) & 0x7fffffff));
    const float largest = max_of(magnitudes), inverse = largest > 0x1p-120f ? 127 / largest : 0;
    for (int i = 0; i < kBlockWidth; i += kLanes) {
      const Vec shifted = fma(load(x + i), splat(inverse), splat(kRounder));
      store_low_bytes(to->codes + i, as_bits(shifted));
      codes += shifted - kRounder;
    }
    // The sum is NaN if a value is not finite, and then so are the results.
    const float sum = sum_of(codes);
    to->scale = largest / 127 + sum * 0;
    to->correction = __builtin_isnan(sum) ? 0 : -code_offset(type) * static_cast<int32_t>(sum);
  }
}

// The codes of columns [4 * step, 4 * step + 4) of a block, a byte each, with their offset.
template <DType kType>
LATHE_INLINE Bits codes_at(const PanelBlock<kType>& block, int step, int vector) {
  const Bits words = load<Bits>(block.words[step % block.kWords][vector]);
  return kType == DType::int8 ? words : step < 4 ? low_nibbles(words) : high_nibbles(words);
}

// Stores the first `cols` results of a row of a panel.
LATHE_INLINE void store_results(float* y, const Vec (&sums)[kVectors], int64_t cols) {
  LATHE_UNROLL for (int v = 0; v < kVectors; ++v, y += kLanes, cols -= kLanes) {
    if (cols >= kLanes) {
      store(y, sums[v]);
    } else if (cols > 0) {
      store_first(y, sums[v], cols);
    }
  }
}

}  // namespace
}  // namespace lathe::cpu
