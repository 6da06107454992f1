#pragma once

#include "backends/cpu/simd/shuffles.h"
#include "backends/cpu/vector_kernels.h"

// Matmuls with one very short side, such as LoRA's. They read their operands where they lie.
namespace lathe::cpu {
namespace {

template <int kRows, int kCols>
void dot_tile(const float* a, int64_t a_row, const float* b, int64_t b_row, float* c, int64_t c_row,
              int64_t k, float scale) {
  Vec sums[kRows][kCols] = {};
  each_vector(
      k, [&](auto at) __attribute__((always_inline)) {
#pragma GCC unroll 4
        for (int j = 0; j < kCols; ++j) {
#pragma GCC unroll 8
          for (int i = 0; i < kRows; ++i) sums[i][j] = fma(at(a + i * a_row), at(b + j * b_row), sums[i][j]);
        }
      });
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kCols; ++j) c[i * c_row + j] = scale * sum_of(sums[i][j]);
  }
}

// Tiles of kRows rows for as long as they fit, and then lower ones.
template <int kRows = kLanes == 16 ? 6 : 3>
void dot_rows(const float* a, int64_t a_row, const float* b, int64_t b_row, float* c, int64_t c_row,
              int64_t m, int64_t n, int64_t k, float scale) {
  for (; m >= kRows; m -= kRows, a += kRows * a_row, c += kRows * c_row) {
    int64_t j = 0;
    for (; j + 4 <= n; j += 4) dot_tile<kRows, 4>(a, a_row, b + j * b_row, b_row, c + j, c_row, k, scale);
    for (; j < n; ++j) dot_tile<kRows, 1>(a, a_row, b + j * b_row, b_row, c + j, c_row, k, scale);
  }
  if constexpr (kRows > 1) dot_rows<kRows / 2>(a, a_row, b, b_row, c, c_row, m, n, k, scale);
}

// 3 vectors of 4 rows, or of 8 with AVX-512, leave registers for a row of b and a broadcast.
constexpr int kOuterVectors = 3, kOuterRows = kLanes == 16 ? 8 : 4;

// The tile of c that starts at `row` and at the cursor. Only a whole one has several vectors.
template <class Input, int kRows, int kVectors, bool kWhole>
[[gnu::noinline]] void add_outer_tile(const OuterProductArgs& p, int64_t row, Cursor<kWhole> at) {
  const int64_t a_row = p.a_row, b_row = p.b_row, c_row = p.c_row;
  // Only the first row of tiles finds b outside the cache.
  const int64_t ahead = at.index + (row == 0 ? p.k * b_row : 0);
  const float* a = p.a + row;
  const auto* b = static_cast<const Input*>(p.b);
  Vec sums[kRows][kVectors];
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = Vec{};
  for (int64_t left = p.k; left > 0; --left, a += a_row, b += b_row) {
    Vec values[kVectors];
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      if (j * kLanes * sizeof(Input) % 64 == 0) prefetch_to_l2(b + ahead + j * kLanes);
      values[j] = read_at(at, b + j * kLanes);
    }
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kVectors; ++i)
      multiply_add(sums[i / kVectors][i % kVectors], splat(a[i / kVectors]), values[i % kVectors]);
  }
  float* c = p.c + row * c_row;
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVectors; ++i) {
    float* to = c + i / kVectors * c_row + i % kVectors * kLanes;
    at.put(to, at(to) + sums[i / kVectors][i % kVectors]);
  }
}

template <class Input, int kVectors, int kRows = kOuterRows, bool kWhole>
LATHE_INLINE void add_outer_tiles(const OuterProductArgs& p, int64_t row, Cursor<kWhole> at) {
  for (; row + kRows <= p.m; row += kRows) add_outer_tile<Input, kRows, kVectors>(p, row, at);
  if constexpr (kRows > 1) add_outer_tiles<Input, kVectors, kRows / 2>(p, row, at);
}

template <class Input>
void add_outer_products_of(const OuterProductArgs& p) {
  int64_t col = 0;
  for (; col + kOuterVectors * kLanes <= p.n; col += kOuterVectors * kLanes)
    add_outer_tiles<Input, kOuterVectors>(p, 0, Cursor<true>{col, kLanes});
  for (; col + kLanes <= p.n; col += kLanes) add_outer_tiles<Input, 1>(p, 0, Cursor<true>{col, kLanes});
  if (col < p.n) add_outer_tiles<Input, 1>(p, 0, Cursor<false>{col, p.n - col});
}

void add_outer_products(const OuterProductArgs& p) {
  p.b_dtype == DType::f32 ? add_outer_products_of<float>(p) : add_outer_products_of<uint16_t>(p);
}

}  // namespace
}  // namespace lathe::cpu
