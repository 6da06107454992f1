#pragma once

#include <cstdint>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

// The vector type and its primitives: the only code that differs between instruction sets.
// Everything under simd/ has internal linkage and calls no inline function from elsewhere. Otherwise the
// linker could keep an AVX-512 copy of that function and hand it to a machine without AVX-512.
namespace lathe::cpu {
namespace {

#define LATHE_INLINE [[gnu::always_inline]] inline

constexpr int kLanes = LATHE_LANES;
using Vec = float __attribute__((vector_size(kLanes * 4)));
using Bits = uint32_t __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));

template <class T = Vec>
LATHE_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
LATHE_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

LATHE_INLINE void prefetch_to_l2(const void* line) { __builtin_prefetch(line, 0, 2); }

LATHE_INLINE Vec splat(float x) { return x - Vec{}; }
LATHE_INLINE Vec as_floats(Bits x) { return __builtin_bit_cast(Vec, x); }
LATHE_INLINE Bits as_bits(Vec x) { return __builtin_bit_cast(Bits, x); }
LATHE_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
LATHE_INLINE int64_t min_of(int64_t a, int64_t b) { return a < b ? a : b; }

LATHE_INLINE Ints lane_numbers() {
  constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

#if defined(__AVX512F__)

LATHE_INLINE __mmask16 first_lanes(int64_t count) { return static_cast<__mmask16>((1u << count) - 1); }
LATHE_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
LATHE_INLINE Vec sqrt(Vec x) { return _mm512_maskz_sqrt_ps(0xffff, x); }
LATHE_INLINE Vec widen_f16(Halves x) { return _mm512_maskz_cvtph_ps(0xffff, __builtin_bit_cast(__m256i, x)); }
LATHE_INLINE Halves narrow_f16(Vec x) {
  return __builtin_bit_cast(Halves, _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
}
LATHE_INLINE Vec load_first(const void* from, int64_t count) {
  return _mm512_maskz_loadu_ps(first_lanes(count), from);
}
LATHE_INLINE void store_first(float* to, Vec x, int64_t count) {
  _mm512_mask_storeu_ps(to, first_lanes(count), x);
}

#elif defined(__AVX2__)

LATHE_INLINE __m256i first_lanes(int64_t count) {
  return __builtin_bit_cast(__m256i, lane_numbers() < static_cast<int32_t>(count));
}
LATHE_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
LATHE_INLINE Vec sqrt(Vec x) { return _mm256_sqrt_ps(x); }
LATHE_INLINE Vec widen_f16(Halves x) { return _mm256_cvtph_ps(__builtin_bit_cast(__m128i, x)); }
LATHE_INLINE Halves narrow_f16(Vec x) {
  return __builtin_bit_cast(Halves, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
LATHE_INLINE Vec load_first(const void* from, int64_t count) {
  return _mm256_maskload_ps(static_cast<const float*>(from), first_lanes(count));
}
LATHE_INLINE void store_first(float* to, Vec x, int64_t count) {
  _mm256_maskstore_ps(to, first_lanes(count), x);
}

#else

LATHE_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }

LATHE_INLINE Vec sqrt(Vec x) {
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}

LATHE_INLINE Vec widen_f16(Halves x) {
  const Bits bits = __builtin_convertvector(x, Bits), magnitude = bits & 0x7fff;
  const Vec subnormal = __builtin_convertvector(__builtin_bit_cast(Ints, magnitude), Vec) * 0x1p-24f;
  const Bits normal = (magnitude << 13) + (112u << 23), special = (magnitude << 13) | 0x7f800000;
  return as_floats(((bits & 0x8000) << 16) | (magnitude < 0x400    ? as_bits(subnormal)
                                              : magnitude < 0x7c00 ? normal
                                                                   : special));
}

LATHE_INLINE Halves narrow_f16(Vec x) {
  const Bits magnitude = as_bits(x) & 0x7fffffff;
  // Adding a half leaves the nearest multiple of 2^-24 in the low bits.
  const Bits subnormal = as_bits(as_floats(magnitude) + 0.5f) - 0x3f000000;
  const Bits normal = (magnitude - (112u << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  const Bits special = magnitude > 0x7f800000 ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
  const Bits bits = magnitude < (113u << 23) ? subnormal : magnitude < (143u << 23) ? normal : special;
  return __builtin_convertvector(bits | ((as_bits(x) >> 16) & 0x8000), Halves);
}

LATHE_INLINE Vec load_first(const void* from, int64_t count) {
  Vec x{};
  __builtin_memcpy(&x, from, count * 4);
  return x;
}

LATHE_INLINE void store_first(float* to, Vec x, int64_t count) { __builtin_memcpy(to, &x, count * 4); }

#endif

// sum += a * b, in sum's own register. Left to choose, GCC overwrites `a` and then spills a full tile.
LATHE_INLINE void multiply_add(Vec& sum, Vec a, Vec b) {
#if defined(__AVX2__)
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = fma(a, b, sum);
#endif
}

// The bf16 values in the low and the high half of each word.
LATHE_INLINE Vec low_halves(Bits pairs) { return as_floats(pairs << 16); }
LATHE_INLINE Vec high_halves(Bits pairs) { return as_floats(pairs & 0xffff0000); }

#if defined(__AVX512BF16__)
constexpr bool kNativeBf16 = true;
LATHE_INLINE Vec dot_pairs(Bits a, Bits b, Vec sum) {
  return _mm512_dpbf16_ps(sum, __builtin_bit_cast(__m512bh, a), __builtin_bit_cast(__m512bh, b));
}
#else
constexpr bool kNativeBf16 = false;
LATHE_INLINE Vec dot_pairs(Bits a, Bits b, Vec sum) {
  return fma(low_halves(a), low_halves(b), fma(high_halves(a), high_halves(b), sum));
}
#endif

using Quad = float __attribute__((vector_size(16)));

template <class Combine>
LATHE_INLINE float reduce(Vec x, Combine combine) {
  Quad quads[kLanes / 4];
  store(quads, x);
  for (int count = kLanes / 8; count > 0; count /= 2) {
    for (int i = 0; i < count; ++i) quads[i] = combine(quads[i], quads[i + count]);
  }
  const Quad pair = combine(quads[0], __builtin_shufflevector(quads[0], quads[0], 2, 3, 0, 1));
  return combine(pair, __builtin_shufflevector(pair, pair, 1, 0, 3, 2))[0];
}

LATHE_INLINE float sum_of(Vec x) {
  return reduce(x, [](Quad a, Quad b) { return a + b; });
}
LATHE_INLINE float max_of(Vec x) {
  return reduce(x, [](Quad a, Quad b) { return a > b ? a : b; });
}

// Within 3 units in the last place. Gives 0 below -87, stops growing at 88, and keeps NaN.
LATHE_INLINE Vec exp(Vec x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Vec capped = splat(88) < x ? splat(88) : x;
  const Vec shifted = fma(capped, splat(1.44269504f), splat(kRounder)), n = shifted - kRounder;
  // ln 2 in two parts, the first short enough for an exact product.
  const Vec r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), capped));
  Vec series = fma(r, splat(1 / 720.f), splat(1 / 120.f));
  series = fma(r, fma(r, fma(r, series, splat(1 / 24.f)), splat(1 / 6.f)), splat(0.5f));
  series = fma(r, fma(r, series, splat(1)), splat(1));
  return x < -87 ? Vec{} : series * as_floats((as_bits(shifted) + 127) << 23);
}

// A position in a row, for loops that are written once for whole vectors and for the last, partial one.
template <bool kWhole>
struct Cursor {
  int64_t index;
  int64_t count;

  LATHE_INLINE Vec operator()(const float* row) const {
    return kWhole ? load(row + index) : load_first(row + index, count);
  }
  LATHE_INLINE void put(float* row, Vec x) const {
    kWhole ? store(row + index, x) : store_first(row + index, x, count);
  }
  // `x` inside the row, `fill` past its end.
  LATHE_INLINE Vec keep(Vec x, float fill = 0) const {
    if constexpr (kWhole) return x;
    return lane_numbers() < static_cast<int32_t>(count) ? x : splat(fill);
  }
};

template <class Body>
LATHE_INLINE void each_vector(int64_t count, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(Cursor<true>{i, kLanes});
  if (i < count) body(Cursor<false>{i, count - i});
}

}  // namespace
}  // namespace lathe::cpu
