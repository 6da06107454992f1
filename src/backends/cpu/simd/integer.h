#pragma once

#include "backends/cpu/simd/vec.h"

// Dot products of bytes, four to a lane: unsigned weights by signed activations.
namespace lathe::cpu {
namespace {

#define LATHE_UNROLL _Pragma("GCC unroll 16")
#define LATHE_KEEP_LOOP _Pragma("GCC unroll 1")

LATHE_INLINE Vec to_floats(Ints x) { return __builtin_convertvector(x, Vec); }

LATHE_INLINE Bits low_nibbles(Bits bytes) { return bytes & 0x0f0f0f0f; }
LATHE_INLINE Bits high_nibbles(Bits bytes) { return (bytes >> 4) & 0x0f0f0f0f; }

// The lowest byte of each lane. Left to itself, GCC moves them one by one.
LATHE_INLINE void store_low_bytes(int8_t* to, Bits x) {
#if defined(__AVX512F__)
  store(to, _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(x)));
#elif defined(__AVX2__)
  const Bits gathered = Bits(_mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0c080400)));
  store(to, gathered[0]);
  store(to + 4, gathered[4]);
#else
  for (int i = 0; i < kLanes; ++i) to[i] = static_cast<int8_t>(x[i]);
#endif
}

// One byte for each lane, with its sign.
LATHE_INLINE Halves widen_signed_bytes(const void* from) {
#if defined(__AVX512BW__)
  return Halves(_mm256_cvtepi8_epi16(load<__m128i>(from)));
#elif defined(__AVX2__)
  return Halves(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(from))));
#else
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(load<Bytes>(from), Halves);
#endif
}

using Shorts = int16_t __attribute__((vector_size(kLanes * 4)));

// Each result is the sum of two neighbouring products.
LATHE_INLINE Shorts multiply_byte_pairs(Bits weights, Bits x) {
#if defined(__AVX512BW__)
  return Shorts(_mm512_maddubs_epi16(__m512i(weights), __m512i(x)));
#elif defined(__AVX2__)
  return Shorts(_mm256_maddubs_epi16(__m256i(weights), __m256i(x)));
#else
  const Shorts even = Shorts(x << 8) >> 8, odd = Shorts(x) >> 8;
  return Shorts(weights & 0x00ff00ff) * even + Shorts((weights >> 8) & 0x00ff00ff) * odd;
#endif
}

// The same for 16-bit integers.
LATHE_INLINE Ints multiply_short_pairs(Bits a, Bits b) {
#if defined(__AVX512BW__)
  return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#else
  return (Ints(a << 16) >> 16) * (Ints(b << 16) >> 16) + (Ints(a) >> 16) * (Ints(b) >> 16);
#endif
}

LATHE_INLINE Ints add_pairs(Shorts pairs, int16_t factor) {
  return multiply_short_pairs(Bits(pairs), Bits(Shorts{} + factor));
}

// Replaces each byte, which is below 16, by that byte of `table`. The table is repeated in every four lanes.
LATHE_INLINE Bits look_up_bytes(Bits table, Bits indices) {
#if defined(__AVX512BW__)
  return Bits(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
#elif defined(__AVX2__)
  return Bits(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
#else
  uint8_t entries[sizeof(Bits)], bytes[sizeof(Bits)];
  store(entries, table);
  store(bytes, indices);
  for (uint8_t& byte : bytes) byte = entries[byte];
  return load<Bits>(bytes);
#endif
}

// The tests define LATHE_EMULATE_VNNI, to cover that logic on any machine.
#if defined(__AVX512VNNI__) || defined(LATHE_EMULATE_VNNI)
constexpr bool kVnni = true;
#else
constexpr bool kVnni = false;
#endif

// With VNNI, a lane sums four products in 32 bits. Without it, each half sums two, and may wrap around.
LATHE_INLINE void add_products(Bits& sum, Bits codes, Bits x) {
#if defined(__AVX512VNNI__)
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(x));
#else
  if constexpr (kVnni) {
    for (int i = 0; i < 32; i += 8) sum += (codes >> i & 255) * Bits(Ints(x << (24 - i)) >> 24);
  } else {
    using Wrapping = uint16_t __attribute__((vector_size(kLanes * 4)));
    sum = Bits(Wrapping(sum) + Wrapping(multiply_byte_pairs(codes, x)));
#if defined(__AVX2__)
    asm("" : "+v"(sum));  // or GCC regroups a pass's additions, and spills all their terms
#endif
  }
#endif
}

#if defined(__AVX512VNNI__)

// The sum over one block.
class ByteSum {
 public:
  LATHE_INLINE void start(int32_t value) { sum_ = Ints{} + value; }
  // In the sum's own register, for the same reason as in multiply_add().
  LATHE_INLINE void add_bytes(Bits weights, Bits x) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum_) : "v"(weights), "v"(x));
  }
  LATHE_INLINE void add_nibbles(Bits weights, Bits x) { add_bytes(weights, x); }
  LATHE_INLINE Ints total() const { return sum_; }

 private:
  Ints sum_;
};

#else

// The sum over one block. Two products of whole bytes would overflow 16 bits, but the 16 products of nibbles
// that a block adds to each half of a lane do not: 16 * 15 * 127 < 2^15. So a byte is taken as two nibbles.
class ByteSum {
 public:
  LATHE_INLINE void start(int32_t value) {
    start_ = value;
    ones_ = sixteens_ = Shorts{};
  }
  LATHE_INLINE void add_bytes(Bits weights, Bits x) {
    add(ones_, low_nibbles(weights), x);
    add(sixteens_, high_nibbles(weights), x);
  }
  LATHE_INLINE void add_nibbles(Bits weights, Bits x) { add(ones_, weights, x); }
  LATHE_INLINE Ints total() const { return add_pairs(ones_, 1) + add_pairs(sixteens_, 16) + start_; }

 private:
  LATHE_INLINE static void add(Shorts& sum, Bits weights, Bits x) {
    sum += multiply_byte_pairs(weights, x);
#if defined(__AVX2__)
    asm("" : "+v"(sum));  // or GCC regroups a block's additions, and spills all their terms
#endif
  }

  Shorts ones_, sixteens_;
  int32_t start_;
};

#endif

}  // namespace
}  // namespace lathe::cpu
