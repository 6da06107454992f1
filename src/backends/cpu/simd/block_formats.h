#pragma once

#include "backends/cpu/simd/integer.h"
#include "quant/block_codecs.h"

// What the integer kernels need to know of each block format. They work on parts of 32 columns, in 8 steps of
// 4 columns: one byte for each column, and one lane for each row.
namespace lathe::cpu {
namespace {

constexpr int kPartWidth = 32, kPartSteps = 8;

// A weight is scale * multiplier * (code - center) - offset, with an unsigned code. Only blocks of 256 have
// multipliers, and their offsets have multipliers too. No format has both a center and offsets.
struct Scheme {
  int width;
  int code_bits;
  int center;
  bool has_offsets = false;
};

LATHE_INLINE Bits nibbles(Bits word, int half) { return low_nibbles(word >> (4 * half)); }

// Formats say what differs from this. Their functions take one block in the format's own bytes, or `words`:
// those of a block of each row, from byte kCodesAt on.
template <class Of, int kCodesStart>
struct Format {
  using Codec = Of;
  static constexpr int kCodesAt = kCodesStart, kCodeWords = (Of::kBytes - kCodesStart) / 4;
  static constexpr int kMultiplierWords = 0;
  static constexpr bool kHasLevels = false;  // if so, 4 bits are stored, and level() of them is code - center

  LATHE_INLINE static uint32_t scale_bits(codec::Bytes block) { return codec::u16_at(block); }
  LATHE_INLINE static Vec scales(Halves bits) { return widen_f16(bits); }
  // From the block's second f16.
  LATHE_INLINE static Vec offsets(Vec stored, Vec /*scales*/) { return -stored; }
  LATHE_INLINE static Bits codes(const Bits* words, int part, int step) {
    return nibbles(words[4 * part + step % 4], step / 4);
  }
};

struct Q8_0 : Format<codec::Q8_0, 2> {
  static constexpr Scheme kScheme{32, 8, 128};
  LATHE_INLINE static Bits codes(const Bits* words, int, int step) { return words[step] ^ 0x80808080; }
};

struct Q4_0 : Format<codec::Q4_0, 2> {
  static constexpr Scheme kScheme{32, 4, 8};
};

struct Q4_1 : Format<codec::Q4_1, 4> {
  static constexpr Scheme kScheme{32, 4, 0, true};
};

struct Q4_ZP : Format<codec::Q4_ZP, 4> {
  static constexpr Scheme kScheme{32, 4, 0, true};
  LATHE_INLINE static Vec offsets(Vec zero_points, Vec scales) { return zero_points * scales; }
};

template <class Of, int kCodesStart>
struct FiveBits : Format<Of, kCodesStart> {
  // The multiplication moves four neighbouring bits to a byte each.
  LATHE_INLINE static Bits codes(const Bits* words, int, int step) {
    return nibbles(words[1 + step % 4], step / 4) | ((words[0] >> (4 * step) & 15) * 0x02040810 & 0x10101010);
  }
};

struct Q5_0 : FiveBits<codec::Q5_0, 2> {
  static constexpr Scheme kScheme{32, 5, 16};
};

struct Q5_1 : FiveBits<codec::Q5_1, 4> {
  static constexpr Scheme kScheme{32, 5, 0, true};
};

struct IQ4_NL : Format<codec::IQ4_NL, 2> {
  static constexpr Scheme kScheme{32, 8, 128};
  static constexpr bool kHasLevels = true;
  static constexpr int level(int index) { return codec::iq4_level(index); }
};

// A panel holds its scales as bf16.
struct MXFP4 : Format<codec::MXFP4, 1> {
  static constexpr Scheme kScheme{32, 5, 16};
  static constexpr bool kHasLevels = true;
  static constexpr int level(int index) { return codec::fp4_level(index); }
  LATHE_INLINE static uint32_t scale_bits(codec::Bytes block) {
    return __builtin_bit_cast(uint32_t, Codec::scale(block, 0)) >> 16;
  }
  LATHE_INLINE static Vec scales(Halves bits) { return low_halves(__builtin_convertvector(bits, Bits)); }
};

// multipliers() gives four signed bytes from the words that a panel holds, for groups 4 * index and on.
template <class Of, int kCodesStart, int kWords>
struct WideFormat : Format<Of, kCodesStart> {
  static constexpr int kMultiplierWords = kWords;
  LATHE_INLINE static Bits multipliers(const Bits* held, int index) { return held[index]; }
};

// A panel holds their 6-bit multipliers as the block does.
template <class Of>
struct KFormat : WideFormat<Of, 16, 3> {
  LATHE_INLINE static uint32_t multiplier_word(codec::Bytes block, int i) {
    return load<uint32_t>(block + 4 + 4 * i);
  }
  LATHE_INLINE static Vec offsets(Vec stored, Vec) { return stored; }
  LATHE_INLINE static Bits multipliers(const Bits* held, int index) { return six_bits(held, 0, index); }
  LATHE_INLINE static Bits offset_multipliers(const Bits* held, int index) {
    return six_bits(held, 1, index);
  }
  LATHE_INLINE static Bits six_bits(const Bits* held, int kind, int index) {
    return index == 0 ? held[kind] & 0x3f3f3f3f : nibbles(held[2], kind) | (held[kind] >> 2 & 0x30303030);
  }
};

struct Q4_K : KFormat<codec::Q4_K> {
  static constexpr Scheme kScheme{256, 4, 0, true};
  LATHE_INLINE static Bits codes(const Bits* words, int part, int step) {
    return nibbles(words[part / 2 * 8 + step], part % 2);
  }
};

struct Q5_K : KFormat<codec::Q5_K> {
  static constexpr Scheme kScheme{256, 5, 0, true};
  LATHE_INLINE static Bits codes(const Bits* words, int part, int step) {
    return Q4_K::codes(words + 8, part, step) | (words[step] >> part & 0x01010101) << 4;
  }
};

struct Q6_K : WideFormat<codec::Q6_K, 0, 4> {
  static constexpr Scheme kScheme{256, 6, 32};
  static constexpr int kCodeWords = 48;
  LATHE_INLINE static uint32_t scale_bits(codec::Bytes block) { return codec::u16_at(block + 208); }
  LATHE_INLINE static uint32_t multiplier_word(codec::Bytes block, int i) {
    return load<uint32_t>(block + 192 + 4 * i);
  }
  LATHE_INLINE static Bits codes(const Bits* words, int part, int step) {
    return nibbles(words[part / 4 * 16 + part % 2 * 8 + step], part / 2 % 2) |
           (words[32 + part / 4 * 8 + step] >> (part % 4 * 2) & 0x03030303) << 4;
  }
};

struct IQ4_XS : WideFormat<codec::IQ4_XS, 8, 2> {
  static constexpr Scheme kScheme{256, 8, 128};
  static constexpr bool kHasLevels = true;
  static constexpr int level(int index) { return codec::iq4_level(index); }
  LATHE_INLINE static uint32_t multiplier_word(codec::Bytes block, int i) {
    uint32_t word = 0;
    for (int byte = 0; byte < 4; ++byte)
      word |= static_cast<uint32_t>(Codec::group_scale(block, 4 * i + byte) & 255) << (8 * byte);
    return word;
  }
};

}  // namespace
}  // namespace lathe::cpu
