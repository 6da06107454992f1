#pragma once

#include <utility>

#include "backends/cpu/simd/vec.h"

// Rearranging and rounding within registers.
namespace lathe::cpu {
namespace {

// In each group of kGroup lanes, alternates runs of kRun lanes from the low or the high halves of a and b.
template <int kGroup, int kRun, bool kHigh, int... kLane>
LATHE_INLINE Vec zip(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(a, b,
                                 (kLane / kRun % 2 * kLanes + kLane / kGroup * kGroup + kHigh * kGroup / 2 +
                                  kLane % kGroup / (2 * kRun) * kRun + kLane % kRun)...);
}

// Transposes the runs in each group of kGroup lanes, among the vectors v[0], v[kRun], v[2 * kRun] and so on.
template <int kGroup, int kRun>
LATHE_INLINE void transpose_runs(Vec* v) {
  constexpr int kCount = kGroup / kRun;
  constexpr std::make_integer_sequence<int, kLanes> kAll;
#pragma GCC unroll 2
  for (int round = 1; round < kCount; round *= 2) {
    Vec zipped[kCount];
#pragma GCC unroll 2
    for (int i = 0; i < kCount / 2; ++i) {
      zipped[2 * i] = zip<kGroup, kRun, false>(v[i * kRun], v[(i + kCount / 2) * kRun], kAll);
      zipped[2 * i + 1] = zip<kGroup, kRun, true>(v[i * kRun], v[(i + kCount / 2) * kRun], kAll);
    }
#pragma GCC unroll 4
    for (int i = 0; i < kCount; ++i) v[i * kRun] = zipped[i];
  }
}

// First within 128 bits and then between them, as x86 shuffles go.
LATHE_INLINE void transpose_vectors(Vec (&v)[kLanes]) {
#pragma GCC unroll 4
  for (int i = 0; i < kLanes; i += 4) transpose_runs<4, 1>(v + i);
  if constexpr (kLanes > 4) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) transpose_runs<kLanes, 4>(v + i);
  }
}

// The even or the odd lanes of a, and then of b.
template <int kFirst, int... kLane>
LATHE_INLINE Bits every_other(Bits a, Bits b, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(a, b, (2 * kLane + kFirst)...);
}

// Left to itself, GCC widens the two halves of a vector apart.
LATHE_INLINE Vec widen_bf16(Halves x) {
#if defined(__AVX512F__)
  return low_halves(Bits(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(x))));
#elif defined(__AVX2__)
  return low_halves(Bits(_mm256_cvtepu16_epi32(__m128i(x))));
#else
  return low_halves(__builtin_convertvector(x, Bits));
#endif
}

// These round to the nearest bf16, ties to even. join_bf16 puts all of `a` before `b`, and interleave_bf16
// puts a lane of each in every word.
#if defined(__AVX512BF16__)

LATHE_INLINE Halves narrow_bf16(Vec x) { return __builtin_bit_cast(Halves, _mm512_cvtneps_pbh(x)); }
LATHE_INLINE Vec join_bf16(Vec a, Vec b) { return __builtin_bit_cast(Vec, _mm512_cvtne2ps_pbh(b, a)); }

LATHE_INLINE Vec interleave_bf16(Vec a, Vec b) {
  const Ints order = lane_numbers() * 0x10001 + (kLanes << 16);
  return __builtin_bit_cast(Vec, _mm512_permutexvar_epi16(__builtin_bit_cast(__m512i, order),
                                                          __builtin_bit_cast(__m512i, join_bf16(a, b))));
}

#else

// In the low half of each word.
LATHE_INLINE Bits round_to_bf16(Vec x) {
  const Bits bits = as_bits(x);
  return (bits & 0x7fffffff) > 0x7f800000 ? (bits >> 16) | 0x40 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

LATHE_INLINE Halves narrow_bf16(Vec x) { return __builtin_convertvector(round_to_bf16(x), Halves); }

LATHE_INLINE Vec join_bf16(Vec a, Vec b) {
  const Halves both[] = {narrow_bf16(a), narrow_bf16(b)};
  return load(both);
}

LATHE_INLINE Vec interleave_bf16(Vec a, Vec b) {
  return as_floats(round_to_bf16(a) | round_to_bf16(b) << 16);
}

#endif

// Reading and writing a row of f32, or of bf16.
template <bool kWhole>
LATHE_INLINE Vec read_at(Cursor<kWhole> at, const float* row) {
  return at(row);
}

template <bool kWhole>
LATHE_INLINE Vec read_at(Cursor<kWhole> at, const uint16_t* row) {
  Halves x{};
  __builtin_memcpy(&x, row + at.index, kWhole ? sizeof x : at.count * 2);
  return widen_bf16(x);
}

template <bool kWhole>
LATHE_INLINE void write_at(Cursor<kWhole> at, float* row, Vec x) {
  at.put(row, x);
}

template <bool kWhole>
LATHE_INLINE void write_at(Cursor<kWhole> at, uint16_t* row, Vec x) {
  const Halves narrow = narrow_bf16(x);
  __builtin_memcpy(row + at.index, &narrow, kWhole ? sizeof narrow : at.count * 2);
}

}  // namespace
}  // namespace lathe::cpu
