#pragma once

#include "backends/cpu/simd/block_formats.h"

// A panel is a sequence of blocks, each of which holds one block of every row. Whatever the format's own
// order of bits, codes of one size are stored alike here, in the way that takes the fewest instructions to
// read.
namespace lathe::cpu {
namespace {

constexpr int kBlockVectors = 2, kBlockPanelRows = kBlockVectors * kLanes;

template <class F>
struct PackedBlock {
  static constexpr Scheme kScheme = F::kScheme;
  static constexpr bool kHasLevels = F::kHasLevels;
  static constexpr int kParts = kScheme.width / kPartWidth, kPartWords = kHasLevels ? 4 : kScheme.code_bits;

  uint16_t factors[kScheme.has_offsets ? 2 : 1][kBlockVectors][kLanes];  // the scales, and the offsets
  uint32_t words[F::kMultiplierWords + kParts * kPartWords][kBlockVectors][kLanes];

  LATHE_INLINE Bits word(int index, int v) const { return load<Bits>(words[index][v]); }
  LATHE_INLINE Vec scales(int v) const { return F::scales(load<Halves>(factors[0][v])); }
  LATHE_INLINE Vec offsets(int v) const {
    return F::offsets(widen_f16(load<Halves>(factors[1][v])), scales(v));
  }

  // Three words hold three 6-bit codes in their low bits. Their top bits are chosen so that this is a fourth.
  LATHE_INLINE static Bits fourth(Bits a, Bits b, Bits c) { return (a >> 2 ^ b >> 4 ^ c >> 6) & 0x3f3f3f3f; }

  // The codes, or the indices of their levels.
  LATHE_INLINE Bits stored(int part, int step, int v) const {
    const auto at = [&](int index) { return word(F::kMultiplierWords + part * kPartWords + index, v); };
    if constexpr (kPartWords == 8) return at(step);
    if constexpr (kPartWords == 6) {
      const int first = step / 4 * 3;
      return step % 4 < 3 ? at(first + step % 4) & 0x3f3f3f3f
                          : fourth(at(first), at(first + 1), at(first + 2));
    }
    const Bits low = nibbles(at(step / 2), step % 2);
    if constexpr (kPartWords == 5)
      return low | ((step < 4 ? at(4) << (4 - step) : at(4) >> (step - 4)) & 0x10101010);
    return low;
  }

  LATHE_INLINE void store_part(int part, int v, const Bits (&codes)[kPartSteps]) {
    Bits to[kPartWords] = {};
    LATHE_UNROLL for (int step = 0; step < kPartSteps; ++step) {
      if constexpr (kPartWords == 8) {
        to[step] = codes[step];
      } else if constexpr (kPartWords == 6) {
        if (step % 4 < 3) continue;
        const Bits* three = codes + step - 3;
        const Bits missing = codes[step] ^ fourth(three[0], three[1], three[2]);
        for (int i = 0; i < 3; ++i) to[step / 4 * 3 + i] = three[i] | (missing << (2 + 2 * i) & 0xc0c0c0c0);
      } else {
        to[step / 2] |= low_nibbles(codes[step]) << (step % 2 * 4);
        if constexpr (kPartWords == 5) to[4] |= (codes[step] >> 4 & 0x01010101) << step;
      }
    }
    for (int i = 0; i < kPartWords; ++i) store(words[F::kMultiplierWords + part * kPartWords + i][v], to[i]);
  }

  // The bits of each code that `kMask` keeps after a shift to the right.
  template <int kShift = 0, uint32_t kMask = 255>
  LATHE_INLINE Bits codes(int part, int step, int v) const {
    if constexpr (kHasLevels) {
      static constexpr auto kTable = [] {
        struct {
          uint8_t bytes[sizeof(Bits)];
        } table{};
        for (size_t i = 0; i < sizeof(Bits); ++i)
          table.bytes[i] = static_cast<uint8_t>((F::level(i % 16) + kScheme.center) >> kShift & kMask);
        return table;
      }();
      return look_up_bytes(load<Bits>(kTable.bytes), stored(part, step, v));
    }
    return stored(part, step, v) >> kShift & kMask * 0x01010101;
  }
};

// Byte `index` of each lane, with its sign.
LATHE_INLINE Ints signed_byte(Bits word, int index) { return Ints(word << (24 - 8 * index)) >> 24; }

template <class F>
void pack_panel(const void* rows, int64_t count, int64_t cols, void* panel) {
  constexpr int kBytes = F::Codec::kBytes;
  static constexpr uint8_t kZeros[kBytes] = {};
  const int64_t blocks = cols / F::kScheme.width;
  const auto* first = static_cast<const uint8_t*>(rows);
  // The rows are read side by side, which the hardware does not prefetch. The next panel's rows follow them.
  const auto* ahead = reinterpret_cast<const char*>(first) + count * blocks * kBytes;
  auto* to = static_cast<PackedBlock<F>*>(panel);
  for (int64_t block = 0; block < blocks; ++block, ++to) {
    alignas(Bits) uint32_t words[kBlockVectors][F::kCodeWords][kLanes];
    for (int row = 0; row < kBlockPanelRows; ++row, ahead += kBytes) {
      for (int i = 0; i < kBytes; i += 64) prefetch_to_l2(ahead + i);
      const uint8_t* from = row < count ? first + (row * blocks + block) * kBytes : kZeros;
      const int v = row / kLanes, lane = row % kLanes;
      to->factors[0][v][lane] = static_cast<uint16_t>(F::scale_bits(from));
      if constexpr (F::kScheme.has_offsets) to->factors[1][v][lane] = load<uint16_t>(from + 2);
      if constexpr (F::kMultiplierWords > 0) {
        for (int i = 0; i < F::kMultiplierWords; ++i) to->words[i][v][lane] = F::multiplier_word(from, i);
      }
      LATHE_UNROLL for (int i = 0; i < F::kCodeWords; ++i) words[v][i][lane] =
          load<uint32_t>(from + F::kCodesAt + 4 * i);
    }
    LATHE_KEEP_LOOP for (int v = 0; v < kBlockVectors; ++v) {
      LATHE_KEEP_LOOP for (int part = 0; part < to->kParts; ++part) {
        Bits codes[kPartSteps];
        LATHE_UNROLL for (int step = 0; step < kPartSteps; ++step) codes[step] =
            F::codes(reinterpret_cast<const Bits*>(words[v]), part, step);
        to->store_part(part, v, codes);
      }
    }
  }
}

template <class F>
void decode_panel(const void* panel, int64_t first_col, int64_t cols, float* values, int64_t values_row) {
  constexpr Scheme kScheme = F::kScheme;
  for (uint64_t col = first_col, end = col + cols; col < end; col += 4, values += 4 * values_row) {
    const PackedBlock<F>& block = static_cast<const PackedBlock<F>*>(panel)[col / kScheme.width];
    const int step = static_cast<int>(col % kScheme.width / 4);
    LATHE_KEEP_LOOP for (int v = 0; v < kBlockVectors; ++v) {
      Vec scales = block.scales(v), offsets{};
      if constexpr (kScheme.has_offsets) offsets = block.offsets(v);
      if constexpr (F::kMultiplierWords > 0) {
        Bits held[F::kMultiplierWords];
        for (int i = 0; i < F::kMultiplierWords; ++i) held[i] = block.word(i, v);
        const int group = 4 * step / F::Codec::kGroup;
        scales *= to_floats(signed_byte(F::multipliers(held, group / 4), group % 4));
        if constexpr (kScheme.has_offsets)
          offsets *= to_floats(signed_byte(F::offset_multipliers(held, group / 4), group % 4));
      }
      const Bits codes = block.codes(step / kPartSteps, step % kPartSteps, v);
      for (int i = 0; i < 4; ++i) {
        store(values + i * values_row + v * kLanes,
              scales * to_floats(Ints(codes >> (8 * i) & 255) - kScheme.center) - offsets);
      }
    }
  }
}

}  // namespace
}  // namespace lathe::cpu
