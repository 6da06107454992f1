#pragma once

#include "backends/cpu/simd/matmul.h"

// matmul() for attention's tiles, with the same register tiles and the same bits. Their sums have only about
// 64 terms, so a call for each register tile would take a tenth of the time.
namespace lathe::cpu {
namespace {

// What is left of MatmulArgs::prefetch, which is one range here. Its two halves take turns, since two streams
// come from memory a tenth faster than one.
struct PrefetchRange {
  const char *next, *other;
  int64_t left;  // lines

  LATHE_INLINE void fetch(int64_t lines) {
    for (; lines > 0 && left > 0; --lines, --left) {
      prefetch_to_l2(next);
      const char* after = next + 64;
      next = other;
      other = after;
    }
  }
};

// Multiplies rows [row, end_row) by the first `cols` columns, both in whole register tiles. With kStreams,
// the matmul waits for memory, so each step prefetches as much as it reads. Else each tile prefetches a few
// lines.
template <PanelFormat kFormat, int kRows, int kVectors, bool kStreams>
[[gnu::noinline]] PrefetchRange multiply_small(const MatmulArgs& args, int64_t row, int64_t end_row,
                                               int64_t cols, PrefetchRange ahead) {
  constexpr int64_t kStepLines = (kVectors * kLanes + 15) / 16, kTileLines = 8 * kStepLines;
  const MatmulArgs p = args;
  const int64_t steps = steps_of<kFormat>(p);
  for (; row < end_row; row += kRows) {
    for (int64_t col = 0; col < cols; col += kVectors * kLanes) {
      if (!kStreams) ahead.fetch(kTileLines);
      Vec sums[kRows][kVectors];
#pragma GCC unroll 32
      for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = Vec{};
      const float* a = static_cast<const float*>(p.a) + row * p.a_row;
      const char* b = static_cast<const char*>(p.b) + 4 * col;
      for (int64_t left = steps; left > 0; --left, a += p.a_step, b += p.b_step) {
        if (kStreams) ahead.fetch(kStepLines);
        asm("" : "+r"(a), "+r"(b));  // as in microkernel()
        add_step<kFormat, false, false>(sums, a, p.a_row, b, 4 * kPanelWidth, 0);
        if constexpr (kFormat == PanelFormat::bf16) {
          a += p.a_step;
          asm("" : "+r"(a), "+r"(b));
          add_step<kFormat, false, true>(sums, a, p.a_row, b, 4 * kPanelWidth, 0);
        }
      }
      if (kFormat == PanelFormat::bf16 && p.k % 2 == 1)
        add_step<kFormat, false, false>(sums, a, p.a_row, b, 4 * kPanelWidth, 0);
      float* c = p.c + row * p.c_row + col;
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i, c += p.c_row) {
#pragma GCC unroll 8
        for (int j = 0; j < kVectors; ++j)
          store(c + j * kLanes, p.accumulate ? load(c + j * kLanes) + sums[i][j] : sums[i][j]);
      }
    }
  }
  return ahead;
}

// One register tile's worth of rows.
template <PanelFormat kFormat, int kRows = kTileRows>
PrefetchRange multiply_few_rows(const MatmulArgs& p, int64_t row, int64_t rows, int64_t cols,
                                PrefetchRange ahead) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_few_rows<kFormat, kRows - 1>(p, row, rows, cols, ahead);
  }
  // A narrow panel would have too few sums in flight.
  if constexpr (kRows <= 2 && kPanelVectors < 4) {
    if (cols % (4 * kLanes) == 0)
      return multiply_small<kFormat, kRows, 4, true>(p, row, row + rows, cols, ahead);
  }
  return multiply_small<kFormat, kRows, kPanelVectors, true>(p, row, row + rows, cols, ahead);
}

template <PanelFormat kFormat>
void small_matmul_as(const MatmulArgs& p) {
  const int64_t cols = p.n / kPanelWidth * kPanelWidth;
  if (cols == 0) return multiply_as<kFormat>(p);
  const auto* first = static_cast<const char*>(p.prefetch.first);
  const int64_t lines = (p.prefetch.bytes + 63) / 64;
  PrefetchRange ahead{first, first + (lines + 1) / 2 * 64, lines};
  // The last two tiles share their rows evenly, as in multiply_as().
  int64_t row = p.m <= 2 * kTileRows ? 0 : p.m % kTileRows == 0 ? p.m : (p.m / kTileRows - 1) * kTileRows;
  if (row > 0) ahead = multiply_small<kFormat, kTileRows, kPanelVectors, false>(p, 0, row, cols, ahead);
  while (row < p.m) {
    const int64_t left = p.m - row, rows = left <= kTileRows ? left : (left + 1) / 2;
    ahead = multiply_few_rows<kFormat>(p, row, rows, cols, ahead);
    row += rows;
  }
  ahead.fetch(lines);
  if (cols == p.n) return;
  MatmulArgs rest = p;
  rest.b = static_cast<const char*>(p.b) + 4 * cols;
  rest.c += cols;
  rest.n -= cols;
  rest.prefetch = {};
  multiply_as<kFormat>(rest);
}

void small_matmul(const MatmulArgs& p) {
  if (p.format == PanelFormat::f32) return small_matmul_as<PanelFormat::f32>(p);
  p.format == PanelFormat::bf16 ? small_matmul_as<PanelFormat::bf16>(p)
                                : small_matmul_as<PanelFormat::bf16_dot>(p);
}

}  // namespace
}  // namespace lathe::cpu
