#pragma once

#include "backends/cpu/simd/shuffles.h"
#include "backends/cpu/simd/softmax.h"

// What flash attention does between its matmuls. A row's bits depend on no other row, and hidden columns add
// exact zeros, so they do not depend on how queries are put into blocks.
namespace lathe::cpu {
namespace {

// A row's shift is raised only when a score exceeds it by this much. After the first tile that is rare, so
// most tiles rescale nothing. Weights stay below e^8, and lose no precision by it.
constexpr float kShiftSlack = 8;

// exp() for x below 88, in a quarter fewer instructions: 2^n times a minimax polynomial for 2^r, |r| <= 1/2,
// whose relative error is 1e-7. Gives 1 at 0 and 0 from -88 down, and keeps NaN. The vectors go through each
// step together, since one alone is a chain of dependent instructions that fills the CPU's scheduler.
template <int kCount>
LATHE_INLINE void attention_exp(Vec (&x)[kCount]) {
  constexpr float kLog2E = 1.44269504f;
  constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves the biased exponent in the low bits
  constexpr float kSeries[] = {0.0013264727f, 0.009671513f, 0.055507336f, 0.24022242f, 0.693147f, 1};
  Vec lowest = splat(-88), shifted[kCount], r[kCount];
#if defined(__AVX2__)
  asm("" : "+v"(lowest));  // against a constant, GCC compares and blends
#endif
#pragma GCC unroll 4
  for (int i = 0; i < kCount; ++i) {
    r[i] = max(lowest, x[i]);
    shifted[i] = fma(r[i], splat(kLog2E), splat(kRounder));
  }
#pragma GCC unroll 4
  for (int i = 0; i < kCount; ++i) {
    r[i] = fma(r[i], splat(kLog2E), kRounder - shifted[i]);
    x[i] = splat(kSeries[0]);
  }
#pragma GCC unroll 8
  for (int term = 1; term < 6; ++term) {
#pragma GCC unroll 4
    for (int i = 0; i < kCount; ++i) x[i] = fma(r[i], x[i], splat(kSeries[term]));
  }
#pragma GCC unroll 4
  for (int i = 0; i < kCount; ++i) x[i] *= as_floats(as_bits(shifted[i]) << 23);
}

LATHE_INLINE Vec attention_exp(Vec x) {
  Vec one[] = {x};
  attention_exp(one);
  return one[0];
}

// The vectors of a row that are exponentiated together.
template <bool kMasked>
constexpr int kExpVectors = kMasked ? 1 : 4;

template <bool kMasked>
LATHE_INLINE Vec where_visible(const ScoreBlock& block, int64_t row, int64_t index, Vec x, float hidden) {
  if constexpr (!kMasked) return x;
  const Ints column = lane_numbers() + static_cast<int32_t>(index);
  return (column >= block.visible[row].first) & (column < block.visible[row].end) ? x : splat(hidden);
}

// Two passes, so that a row's exponentials do not wait for the search of its maximum.
template <bool kMasked>
void softmax_rows(const ScoreBlock block, const SoftmaxRows state) {
  const int64_t count = kMasked ? block.count : kTileKeys;
  for (int64_t i = 0; i < block.rows; ++i) {
    const float* row = block.scores + i * kTileKeys;
    Vec maxima = where_visible<kMasked>(block, i, 0, load(row), kMinusInfinity);
    for (int64_t j = kLanes; j < count; j += kLanes)
      maxima = max(maxima, where_visible<kMasked>(block, i, j, load(row + j), kMinusInfinity));
    const float top = max_of(maxima), shift = state.shifts[i];
    if (!(top > shift + kShiftSlack)) continue;
    state.shifts[i] = top;
    if (shift == kMinusInfinity) continue;
    const float correction = attention_exp(splat(shift - top))[0];
    store(state.sums + i * kLanes, load(state.sums + i * kLanes) * correction);
    scale(state.outputs + i * state.width, correction, state.width, state.outputs + i * state.width);
  }
  for (int64_t i = 0; i < block.rows; ++i) {
    float* row = block.scores + i * kTileKeys;
    const Vec shift = splat(state.shifts[i]);
    Vec sums = load(state.sums + i * kLanes);
    for (int64_t j = 0; j < count; j += kExpVectors<kMasked> * kLanes) {
      Vec weights[kExpVectors<kMasked>];
#pragma GCC unroll 4
      for (int v = 0; v < kExpVectors<kMasked>; ++v)
        weights[v] = where_visible<kMasked>(block, i, j, load(row + j + v * kLanes) - shift, kMinusInfinity);
      attention_exp(weights);
#pragma GCC unroll 4
      for (int v = 0; v < kExpVectors<kMasked>; ++v) {
        store(row + j + v * kLanes, weights[v]);
        sums += weights[v];
      }
    }
    store(state.sums + i * kLanes, sums);
  }
}

void softmax_tile(const ScoreBlock& block, const SoftmaxRows& state) {
  block.visible ? softmax_rows<true>(block, state) : softmax_rows<false>(block, state);
}

void merge_softmax(const SoftmaxRows& part_rows, int64_t rows, const SoftmaxRows& total_rows) {
  const SoftmaxRows part = part_rows, total = total_rows;
  for (int64_t i = 0; i < rows; ++i) {
    const Vec ours = splat(total.shifts[i]), theirs = splat(part.shifts[i]), shift = max(ours, theirs);
    const Vec finite = max(shift, splat(-__FLT_MAX__));  // both may be empty
    const Vec kept = attention_exp(ours - finite), added = attention_exp(theirs - finite);
    const auto merge = [=](float* from, int64_t count, float* to) __attribute__((always_inline)) {
      each_vector(count, [=](auto at) {
        at.put(to, fma(at(from), added, at(to) * kept));
        at.put(from, Vec{});
      });
    };
    merge(part.sums + i * kLanes, kLanes, total.sums + i * kLanes);
    merge(part.outputs + i * part.width, part.width, total.outputs + i * part.width);
    total.shifts[i] = shift[0];
    part.shifts[i] = kMinusInfinity;
  }
}

template <bool kMasked>
void softmax_rows_backward(const ScoreBlock block, const float* logsumexp, const float* delta,
                           float* gradients) {
  const int64_t count = kMasked ? block.count : kTileKeys;
  for (int64_t i = 0; i < block.rows; ++i, gradients += kTileKeys) {
    float* row = block.scores + i * kTileKeys;
    const Vec shift = splat(logsumexp[i]), mean = splat(delta[i]);
    for (int64_t j = 0; j < count; j += kExpVectors<kMasked> * kLanes) {
      Vec weights[kExpVectors<kMasked>];
#pragma GCC unroll 4
      for (int v = 0; v < kExpVectors<kMasked>; ++v) weights[v] = load(row + j + v * kLanes) - shift;
      attention_exp(weights);
#pragma GCC unroll 4
      for (int v = 0; v < kExpVectors<kMasked>; ++v) {
        float* gradient = gradients + j + v * kLanes;
        store(row + j + v * kLanes, where_visible<kMasked>(block, i, j, weights[v], 0));
        store(gradient, where_visible<kMasked>(block, i, j, weights[v] * (load(gradient) - mean), 0));
      }
    }
  }
}

void softmax_backward(const ScoreBlock& block, const float* logsumexp, const float* delta, float* gradients) {
  block.visible ? softmax_rows_backward<true>(block, logsumexp, delta, gradients)
                : softmax_rows_backward<false>(block, logsumexp, delta, gradients);
}

// row_at(i, cursor) gives a vector of row i.
template <class RowAt>
LATHE_INLINE void store_row_pairs(RowAt row_at, int64_t rows, int64_t cols, float* to, int64_t to_row) {
  for (int64_t i = 0; i < rows; i += 2, to += to_row) {
    each_vector(cols, [=](auto at) {
      at.put(to, interleave_bf16(row_at(i, at), i + 1 < rows ? row_at(i + 1, at) : Vec{}));
    });
  }
}

void pair_rows(const float* from, int64_t from_row, int64_t rows, int64_t cols, void* to, int64_t to_row) {
  store_row_pairs([=](int64_t i, auto at) { return at(from + i * from_row); }, rows, cols,
                  static_cast<float*>(to), to_row);
}

LATHE_INLINE Vec load_codes(const int8_t* from) {
#if defined(__AVX512F__)
  return __builtin_convertvector(Ints(_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from))), Vec);
#elif defined(__AVX2__)
  return __builtin_convertvector(Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)))), Vec);
#else
  using Codes = int8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(load<Codes>(from), Vec);
#endif
}

template <bool kByRow>
void widen_scaled_codes(const ScaledCodes m, DType dtype, float* to) {
  const auto row_at = [=](int64_t i, auto at) {
    return load_codes(m.codes + i * m.cols + at.index) * (kByRow ? splat(m.row_scales[i]) : at(m.col_scales));
  };
  if (dtype == DType::bf16) return store_row_pairs(row_at, m.rows, m.cols, to, m.cols);
  for (int64_t i = 0; i < m.rows; ++i)
    each_vector(m.cols, [=](auto at) { at.put(to + i * m.cols, row_at(i, at)); });
}

void widen_codes(const ScaledCodes& matrix, DType dtype, void* to) {
  matrix.row_scales ? widen_scaled_codes<true>(matrix, dtype, static_cast<float*>(to))
                    : widen_scaled_codes<false>(matrix, dtype, static_cast<float*>(to));
}

}  // namespace
}  // namespace lathe::cpu
