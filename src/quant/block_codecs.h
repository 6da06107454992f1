#pragma once

#include <bit>
#include <cstdint>

#include "quant/block_format.h"

// How each block format lays out its bytes. Weight i of block b is scale(b, i) * code(b, i) - offset(b, i).
// The scale and the offset are the same for kGroup weights in a row. Except in FP8, which has no offset, the
// product is exact in f32, so fusing it with the subtraction changes no bit. Blocks need not be aligned.
//
// CUDA kernels use this too. All of it is private to the including file, so that a copy built for one
// instruction set is never linked into another's code.
namespace lathe::codec {
namespace {  // NOLINT(cert-dcl59-cpp, google-build-namespaces, misc-anonymous-namespace-in-header)

using Bytes = const uint8_t*;

constexpr uint32_t u16_at(Bytes b) { return b[0] | uint32_t{b[1]} << 8; }
constexpr uint32_t u32_at(Bytes b) { return u16_at(b) | u16_at(b + 2) << 16; }
constexpr float from_bits(uint32_t bits) { return __builtin_bit_cast(float, bits); }

constexpr float from_f16(uint32_t bits) {
  const uint32_t magnitude = bits & 0x7fff;
  const float value = magnitude < 0x400
                          ? static_cast<float>(magnitude) * 0x1p-24f
                          : from_bits((magnitude << 13) + ((magnitude < 0x7c00 ? 112u : 224u) << 23));
  return bits & 0x8000 ? -value : value;
}
constexpr float f16_at(Bytes b) { return from_f16(u16_at(b)); }

// In each run of `span` bytes, the low halves hold `span` codes and the high halves the next `span`.
constexpr int nibble_at(Bytes b, int i, int span) {
  return b[i / (2 * span) * span + i % span] >> (i / span % 2 * 4) & 15;
}

// Signed byte `index` of 16, which are given as two little-endian words.
constexpr int table_entry(uint64_t low, uint64_t high, int index) {
  return static_cast<int8_t>((index < 8 ? low : high) >> (index % 8 * 8));
}

// -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
constexpr int iq4_level(int index) { return table_entry(0xf6eaddcfbfad9881, 0x7159453526190d01, index); }
// Twice the values of E2M1: 0, 1, 2, 3, 4, 6, 8, 12, and their negatives.
constexpr int fp4_level(int index) { return table_entry(0x0c08060403020100, 0xf4f8fafcfdfeff00, index); }

// Unless a format says otherwise, a block starts with an f16 scale, and has no offset.
template <int kBlockWidth, int kBlockBytes, int kGroupWidth = 32>
struct Block {
  static constexpr int kWidth = kBlockWidth, kBytes = kBlockBytes, kGroup = kGroupWidth;
  static constexpr float scale(Bytes b, int) { return f16_at(b); }
  static constexpr float offset(Bytes, int) { return 0; }
};

// d, 32 signed bytes
struct Q8_0 : Block<32, 34> {
  static constexpr int code(Bytes b, int i) { return static_cast<int8_t>(b[2 + i]); }
};

// d, 32 nibbles
struct Q4_0 : Block<32, 18> {
  static constexpr int code(Bytes b, int i) { return nibble_at(b + 2, i, 16) - 8; }
};

// d, the f16 minimum, 32 nibbles
struct Q4_1 : Block<32, 20> {
  static constexpr float offset(Bytes b, int) { return -f16_at(b + 2); }
  static constexpr int code(Bytes b, int i) { return nibble_at(b + 4, i, 16); }
};

// 32 fifth bits, then 32 nibbles.
constexpr int five_bits_at(Bytes b, int i) { return nibble_at(b + 4, i, 16) | (b[i / 8] >> i % 8 & 1) << 4; }

struct Q5_0 : Block<32, 22> {
  static constexpr int code(Bytes b, int i) { return five_bits_at(b + 2, i) - 16; }
};

struct Q5_1 : Block<32, 24> {
  static constexpr float offset(Bytes b, int) { return -f16_at(b + 2); }
  static constexpr int code(Bytes b, int i) { return five_bits_at(b + 4, i); }
};

// d, dmin, and 12 bytes that hold a 6-bit multiple of each for each group of 32.
template <int kBlockBytes>
struct KBlock : Block<256, kBlockBytes> {
  static constexpr int group_scale(Bytes b, int g) {
    return g < 4 ? b[4 + g] & 63 : (b[8 + g] & 15) | b[g] >> 6 << 4;
  }
  static constexpr int group_offset(Bytes b, int g) {
    return g < 4 ? b[8 + g] & 63 : b[8 + g] >> 4 | b[4 + g] >> 6 << 4;
  }
  static constexpr float scale(Bytes b, int i) {
    return f16_at(b) * static_cast<float>(group_scale(b, i / 32));
  }
  static constexpr float offset(Bytes b, int i) {
    return f16_at(b + 2) * static_cast<float>(group_offset(b, i / 32));
  }
};

// Then 256 nibbles.
struct Q4_K : KBlock<144> {
  static constexpr int code(Bytes b, int i) { return nibble_at(b + 16, i, 32); }
};

// Then 256 fifth bits and 256 nibbles.
struct Q5_K : KBlock<176> {
  static constexpr int code(Bytes b, int i) {
    return nibble_at(b + 48, i, 32) | (b[16 + i % 32] >> i / 32 & 1) << 4;
  }
};

// 256 nibbles, 256 pairs of high bits, a signed multiple of d for each group of 16, and d.
struct Q6_K : Block<256, 210, 16> {
  static constexpr float scale(Bytes b, int i) {
    return f16_at(b + 208) * static_cast<float>(static_cast<int8_t>(b[192 + i / 16]));
  }
  static constexpr int code(Bytes b, int i) {
    return (nibble_at(b, i, 64) | (b[128 + i / 128 * 32 + i % 32] >> (i / 32 % 4 * 2) & 3) << 4) - 32;
  }
};

// d, 32 indices of levels
struct IQ4_NL : Block<32, 18> {
  static constexpr int code(Bytes b, int i) { return iq4_level(nibble_at(b + 2, i, 16)); }
};

// d, the 2 high and the 4 low bits of a multiple of d for each group of 32, and 256 indices of levels
struct IQ4_XS : Block<256, 136> {
  static constexpr int group_scale(Bytes b, int g) {
    return (nibble_at(b + 4, g, 1) | static_cast<int>(u16_at(b + 2) >> 2 * g & 3) << 4) - 32;
  }
  static constexpr float scale(Bytes b, int i) {
    return f16_at(b) * static_cast<float>(group_scale(b, i / 32));
  }
  static constexpr int code(Bytes b, int i) { return iq4_level(nibble_at(b + 8, i, 16)); }
};

// An exponent, and 32 E2M1 values. The scale is half of 2^(exponent - 127), as the codes are doubled.
struct MXFP4 : Block<32, 17> {
  static constexpr float scale(Bytes b, int) {
    return from_bits(b[0] < 2 ? 0x200000u << b[0] : (b[0] - 1u) << 23);
  }
  static constexpr int code(Bytes b, int i) { return fp4_level(nibble_at(b + 1, i, 16)); }
};

// d, the zero point as an f16 integer from 0 to 16, and 32 nibbles. A weight is d * (code - zero point).
struct Q4_ZP : Block<32, 20> {
  static constexpr float offset(Bytes b, int) { return f16_at(b) * f16_at(b + 2); }
  static constexpr int code(Bytes b, int i) { return nibble_at(b + 4, i, 16); }
};

// An f32 scale, and 32 E4M3 values.
struct FP8 : Block<32, 36> {
  static constexpr float scale(Bytes b, int) { return from_bits(u32_at(b)); }
  static constexpr float code(Bytes b, int i) {
    const uint32_t byte = b[4 + i], magnitude = byte & 0x7f;
    return 256 * from_f16((byte & 0x80) << 8 | (magnitude == 0x7f ? 0x7e00 : magnitude << 7));
  }
};

template <int kElementBytes>
struct Float : Block<1, kElementBytes, 1> {
  static constexpr float scale(Bytes, int) { return 1; }
};
struct F32 : Float<4> {
  static constexpr float code(Bytes b, int) { return from_bits(u32_at(b)); }
};
struct F16 : Float<2> {
  static constexpr float code(Bytes b, int) { return f16_at(b); }
};
struct BF16 : Float<2> {
  static constexpr float code(Bytes b, int) { return from_bits(u16_at(b) << 16); }
};

// Returns f(Codec{}).
template <class Function>
constexpr auto with_codec(BlockType type, Function f) {
  switch (type) {
    case BlockType::q8_0: return f(Q8_0{});
    case BlockType::q4_0: return f(Q4_0{});
    case BlockType::q4_1: return f(Q4_1{});
    case BlockType::q5_0: return f(Q5_0{});
    case BlockType::q5_1: return f(Q5_1{});
    case BlockType::q4_k: return f(Q4_K{});
    case BlockType::q5_k: return f(Q5_K{});
    case BlockType::q6_k: return f(Q6_K{});
    case BlockType::iq4_nl: return f(IQ4_NL{});
    case BlockType::iq4_xs: return f(IQ4_XS{});
    case BlockType::mxfp4: return f(MXFP4{});
    case BlockType::q4_zp: return f(Q4_ZP{});
    case BlockType::fp8: return f(FP8{});
    case BlockType::f16: return f(F16{});
    case BlockType::bf16: return f(BF16{});
    case BlockType::f32: break;
  }
  return f(F32{});
}

// kCount weights of a row of blocks, from the `index`th such run. kCount divides 16.
template <int kCount>
constexpr void weights_at(BlockType type, Bytes row, uint32_t index, float* values) {
  with_codec(type, [&]<class Codec>(Codec) {
    const uint32_t column = index * kCount;
    const Bytes b = row + column / Codec::kWidth * Codec::kBytes;
    const int first = static_cast<int>(column % Codec::kWidth);
    const float scale = Codec::scale(b, first), offset = Codec::offset(b, first);
    for (int i = 0; i < kCount; ++i) {
      const auto code =
          Codec::kWidth == 1 ? Codec::code(b + i * Codec::kBytes, 0) : Codec::code(b, first + i);
      values[i] = scale * static_cast<float>(code) - offset;
    }
  });
}

}  // namespace
}  // namespace lathe::codec
