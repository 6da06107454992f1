#pragma once

#include "backends/cpu/matmul/block_kernels.h"
#include "backends/cpu/simd/block_formats.h"

// The exact sums of codes times activations, and the form of the activations that they need.
namespace lathe::cpu {
namespace {

// With VNNI, a lane sums products in 32 bits. Without it, each half of a lane sums two products a step in 16
// bits, which takes half the multiplications of widening each step. Those sums start at minus the center
// times the activations and may wrap around, as long as the result fits: steps * 2 * |code - center| * 127 <
// 2^15. So a part takes two passes if its codes are too large: over 4 steps each, or over one nibble of each
// code.
template <Scheme kScheme>
struct Passes {
  static constexpr bool kByHalves =
      kScheme.code_bits == 6 || (!kVnni && kScheme.code_bits == 5 && kScheme.center == 0);
  static constexpr bool kByNibbles = !kVnni && kScheme.code_bits == 8;
  static constexpr int kCount = kByHalves || kByNibbles ? 2 : 1, kSteps = kByHalves ? 4 : 8;

  static constexpr int step(int pass, int i) { return kByHalves ? 4 * pass + i : i; }
  static constexpr bool is_centered(int pass) { return kScheme.center != 0 && (!kByNibbles || pass == 1); }
  // Which of InputChunk::sums a centered pass starts from.
  static constexpr int start(int part, int pass) { return kByHalves ? 2 * part + pass : part; }
  static constexpr int shift(int pass) { return kByNibbles ? 4 * pass : 0; }
};

// Signed byte `index` of each lane, as multiplied() takes it.
LATHE_INLINE Bits multiplier_from(Bits word, int index) {
  if constexpr (kVnni) return Bits(Ints(word << (24 - 8 * index)) >> 24);
#if defined(__AVX2__)
  return Bits(Shorts(look_up_bytes(word, Bits((lane_numbers() & 3) * 4 + index) * 0x01010101)) >> 8);
#else
  const Bits byte = word >> (8 * index) & 255;
  return Bits(Shorts(byte << 8 | byte << 24) >> 8);
#endif
}

LATHE_INLINE Bits constant_multiplier(uint32_t value) { return Bits{} + (kVnni ? value : value * 0x10001); }

LATHE_INLINE Ints multiplied(Bits sum, Bits multiplier) {
  return kVnni ? Ints(sum * multiplier) : multiply_short_pairs(sum, multiplier);
}

// The sums of activations' codes that go into the low and the high half of a lane.
struct CodeSums {
  uint32_t low = 0, high = 0;

  LATHE_INLINE void add(Bits codes) {
    using Four = uint32_t __attribute__((vector_size(16)));
    Four fours[kLanes / 4], sum{};
    store(fours, codes);
    for (const Four four : fours) sum += four;
    low += sum[0] + sum[1];
    high += sum[2] + sum[3];
  }
};

// The offsets of parts 4i, 4i + 2, and of 4i + 1, 4i + 3, share a lane: they are a word's even and odd bytes.
constexpr int offset_pair_of(int part) { return part / 4 * 2 + part % 2; }

template <Scheme kScheme>
void quantize_chunks(const float* x, int64_t cols, InputChunk* chunks, int64_t stride) {
  using P = Passes<kScheme>;
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  constexpr int kSummed = kScheme.center != 0 ? 4 * P::kSteps : kPartWidth;
  constexpr uint32_t kCenter = kScheme.center >> P::shift(1);
  for (int64_t col = 0; col < cols; col += kScheme.width, x += kScheme.width) {
    InputChunk& to = chunks[col / kChunkWidth * stride];
    const int first = static_cast<int>(col % kChunkWidth);
    // As integers, so that a NaN is the largest.
    Ints magnitudes{};
    for (int i = 0; i < kScheme.width; i += kLanes) {
      const Ints magnitude = load<Ints>(x + i) & 0x7fffffff;
      magnitudes = magnitude > magnitudes ? magnitude : magnitudes;
    }
    const Vec finite = as_floats(Bits(magnitudes));
    // The scale is NaN if a value is not finite, and then so are the results.
    const float largest = max_of(finite), scale = largest / 127 + sum_of(finite * 0);
    const float inverse = largest > 0x1p-120f ? 127 / largest : 0;
    to.scales[first / kScheme.width] = scale;
    LATHE_KEEP_LOOP for (int at = 0; at < kScheme.width; at += kSummed) {
      Bits codes{};
      for (int i = at; i < at + kSummed; i += kLanes) {
        const Bits shifted = as_bits(fma(load(x + i), splat(inverse), splat(kRounder)));
        store_low_bytes(to.codes + first + i, shifted);
        codes += shifted - as_bits(splat(kRounder));
      }
      CodeSums sums;
      sums.add(codes);
      const uint32_t sum = sums.low + sums.high;
      const int index = (first + at) / kSummed;
      if constexpr (kScheme.center != 0) {
        to.sums[index] = kVnni ? -kCenter * sum : (-kCenter * sums.low & 0xffff) | -kCenter * sums.high << 16;
      } else if constexpr (kScheme.width == kPartWidth) {
        store(&to.sums[index], -scale * static_cast<float>(static_cast<int32_t>(sum)));
      } else {
        store(reinterpret_cast<char*>(&to.sums[offset_pair_of(index)]) + (index & 2),
              static_cast<uint16_t>(-sum));
      }
    }
  }
}

}  // namespace
}  // namespace lathe::cpu
