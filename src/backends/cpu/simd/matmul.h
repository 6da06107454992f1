#pragma once

#include "backends/cpu/simd/vec.h"
#include "backends/cpu/vector_kernels.h"

namespace lathe::cpu {
namespace {

// The GEMM microkernel keeps a tile of the result in registers. 6 rows x 2 vectors take 12 of AVX2's 16, and
// 6 x 4 take 24 of AVX-512's 32, leaving room for one step of the panel and a broadcast.
constexpr int kTileRows = kLanes == 4 ? 4 : 6;
constexpr int kPanelVectors = kLanes == 16 ? 4 : 2;
constexpr int kPanelWidth = kPanelVectors * kLanes;

// Far enough to cover the latency of memory when a matmul of few rows streams its weights.
constexpr int kPanelAheadBytes = 64 * kPanelWidth;

template <PanelFormat kFormat>
constexpr int kVectorBytes = kLanes*(kFormat == PanelFormat::f16 ? 2 : 4);

// Other prefetches are spread over a tile, a few before each interval of steps. A burst would occupy all of
// the core's line fill buffers, and stall the tile.
constexpr int64_t kIntervalSteps = kPanelVectors == 4 ? 16 : 32;
constexpr int64_t kIntervalLines = 8;  // intervals shrink until each prefetches at most this many lines

template <PanelFormat kFormat>
LATHE_INLINE int64_t steps_of(const MatmulArgs& p) {
  return kFormat == PanelFormat::bf16 ? p.k / 2 : kFormat == PanelFormat::bf16_dot ? (p.k + 1) / 2 : p.k;
}

// Where vector `j` of a tile lies within a step.
template <PanelFormat kFormat>
LATHE_INLINE int64_t vector_offset(int j, int64_t b_panel) {
  return j / kPanelVectors * b_panel + j % kPanelVectors * kVectorBytes<kFormat>;
}

// A rank-1 update: adds one column of a times one row of b to the tile. These are functions, not lambdas,
// because GCC keeps what a lambda captures in memory for long enough to spill the tile.
template <PanelFormat kFormat, bool kPartial, bool kHighHalf, int kRows, int kVectors>
LATHE_INLINE void add_step(Vec (&sums)[kRows][kVectors], const float* a, int64_t a_row, const char* b,
                           int64_t b_panel, int64_t columns) {
  Vec row[kVectors];
#pragma GCC unroll 8
  for (int j = 0; j < kVectors; ++j) {
    const char* at = b + vector_offset<kFormat>(j, b_panel);
    if constexpr (kFormat == PanelFormat::bf16) {
      const Bits pairs = kPartial ? as_bits(load_first(at, columns)) : load<Bits>(at);
      row[j] = kHighHalf ? high_halves(pairs) : low_halves(pairs);
    } else if constexpr (kFormat == PanelFormat::f16) {
      row[j] = widen_f16(load<Halves>(at));
    } else {
      row[j] = kPartial ? load_first(at, columns) : load(at);
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j) {
      if constexpr (kFormat == PanelFormat::bf16_dot) {
        sums[i][j] = dot_pairs(load<uint32_t>(a + i * a_row) + Bits{}, as_bits(row[j]), sums[i][j]);
      } else {
        multiply_add(sums[i][j], splat(a[i * a_row]), row[j]);
      }
    }
  }
}

// A tile's part of MatmulArgs::prefetch. At 16 bytes it is passed in registers. Copying it to the stack would
// defeat store forwarding, and so wait for the stores of the previous tile.
struct TilePrefetch {
  const char* from = nullptr;
  int32_t lines = 0;  // in each interval
  int32_t interval = kIntervalSteps;
};

// kVectors may span several panels. With kPartial the tile is one vector, of which `columns` lanes exist.
template <PanelFormat kFormat, int kRows, int kVectors, bool kPartial = false>
[[gnu::noinline]] void microkernel(const MatmulArgs& p, const float* a, const char* b, float* c,
                                   TilePrefetch fetch, int64_t columns = 0) {
  const int64_t a_row = p.a_row, a_step = p.a_step, b_step = p.b_step, b_panel = p.b_panel, c_row = p.c_row;
  Vec sums[kRows][kVectors];
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j) sums[i][j] = Vec{};
  }

  const int64_t steps = steps_of<kFormat>(p), interval = p.prefetch.first ? fetch.interval : steps;
  // If the caller gives a prefetch hint, what lies past this panel may be of no use.
  const int64_t ahead = p.prefetch.first ? 0 : kPanelAheadBytes;
  const int64_t interval_rows = interval * kRows <= steps ? 1 : kTileRows;  // of c, to prefetch
  for (int64_t done = 0, row = 0; done < steps; done += interval) {
    for (const int64_t end = min_of(row + interval_rows, kRows); row < end; ++row) {
      for (int j = 0; j < kVectors * kLanes; j += 16) __builtin_prefetch(c + row * c_row + j, 1);
    }
    for (int64_t i = 0; i < fetch.lines; ++i, fetch.from += 64) prefetch_to_l2(fetch.from);
    for (int64_t left = min_of(interval, steps - done); left > 0; --left, a += a_step, b += b_step) {
      if constexpr (kRows <= 3) {
#pragma GCC unroll 8
        for (int j = 0; j < kVectors; ++j) {
          if (vector_offset<kFormat>(j, 0) % 64 == 0)
            prefetch_to_l2(b + vector_offset<kFormat>(j, b_panel) + ahead);
        }
      }
      add_step<kFormat, kPartial, false>(sums, a, a_row, b, b_panel, columns);
      if constexpr (kFormat == PanelFormat::bf16) {
        a += a_step;
        // This barrier makes the compiler reload b and reuse a's offsets. Otherwise it runs out of registers.
        asm("" : "+r"(a), "+r"(b));
        add_step<kFormat, kPartial, true>(sums, a, a_row, b, b_panel, columns);
      }
    }
  }
  if (kFormat == PanelFormat::bf16 && p.k % 2 == 1)
    add_step<kFormat, kPartial, false>(sums, a, a_row, b, b_panel, columns);

  const bool accumulate = p.accumulate;
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j) {
      const Cursor<!kPartial> at{j * kLanes, columns};
      at.put(c + i * c_row, accumulate ? at(c + i * c_row) + sums[i][j] : sums[i][j]);
    }
  }
}

template <PanelFormat kFormat, int kRows>
void multiply_rows(const MatmulArgs& p, const float* a, float* c, TilePrefetch fetch) {
  int64_t column = 0;
  const auto b = [&] {
    return static_cast<const char*>(p.b) + column / kPanelWidth * p.b_panel +
           column % kPanelWidth / kLanes * kVectorBytes<kFormat>;
  };
  // Each tile prefetches from one of the hinted panels. With a stride of 0 there is only one.
  const auto next_fetch = [&] {
    const TilePrefetch own = fetch;
    fetch = p.prefetch.stride > 0 ? TilePrefetch{own.from + p.prefetch.stride, own.lines, own.interval}
                                  : TilePrefetch{};
    return own;
  };
  // With few rows, a narrow panel has too few sums in flight to keep up with memory.
  constexpr int kWide = kRows <= 2 && kPanelVectors < 4 ? 8 / kRows : 0;
  if constexpr (kWide > 0) {
    for (; column + kWide * kLanes <= p.n; column += kWide * kLanes)
      microkernel<kFormat, kRows, kWide>(p, a, b(), c + column, next_fetch());
  }
  for (; column + kPanelWidth <= p.n; column += kPanelWidth)
    microkernel<kFormat, kRows, kPanelVectors>(p, a, b(), c + column, next_fetch());
  for (; column + 2 * kLanes <= p.n; column += 2 * kLanes, fetch = {})
    microkernel<kFormat, kRows, 2>(p, a, b(), c + column, fetch);
  for (; column < p.n; column += kLanes, fetch = {})
    microkernel<kFormat, kRows, 1, true>(p, a, b(), c + column, fetch, min_of(kLanes, p.n - column));
}

template <PanelFormat kFormat, int kRows = kTileRows>
void multiply_some_rows(const MatmulArgs& p, int64_t first, int64_t rows, TilePrefetch fetch) {
  if (rows == kRows) {
    multiply_rows<kFormat, kRows>(p, static_cast<const float*>(p.a) + first * p.a_row, p.c + first * p.c_row,
                                  fetch);
  } else if constexpr (kRows > 1) {
    multiply_some_rows<kFormat, kRows - 1>(p, first, rows, fetch);
  }
}

template <PanelFormat kFormat>
void multiply_as(const MatmulArgs& p) {
  // Each row of tiles prefetches its part of the hinted panels.
  const int64_t steps = steps_of<kFormat>(p), tiles = (p.m + kTileRows - 1) / kTileRows;
  int64_t interval = kIntervalSteps;
  while (interval > 1 && p.prefetch.bytes / 64 * interval > kIntervalLines * tiles * steps) interval /= 2;
  const int64_t intervals = (steps + interval - 1) / interval, all_intervals = tiles * intervals;
  const int64_t lines = p.prefetch.bytes > 0 && all_intervals > 0
                            ? (p.prefetch.bytes / 64 + all_intervals - 1) / all_intervals
                            : 0;
  for (int64_t row = 0, fetched = 0; row < p.m; fetched += 64 * lines * intervals) {
    // The last two tiles share their rows evenly: 4 + 4 is faster than 6 + 2.
    const int64_t left = p.m - row, rows = left <= kTileRows ? left : min_of(kTileRows, (left + 1) / 2);
    multiply_some_rows<kFormat>(
        p, row, rows,
        {static_cast<const char*>(p.prefetch.first) + fetched,
         static_cast<int32_t>(fetched < p.prefetch.bytes ? lines : 0), static_cast<int32_t>(interval)});
    row += rows;
  }
}

void matmul(const MatmulArgs& p) {
  switch (p.format) {
    case PanelFormat::f32: return multiply_as<PanelFormat::f32>(p);
    case PanelFormat::f16: return multiply_as<PanelFormat::f16>(p);
    case PanelFormat::bf16: return multiply_as<PanelFormat::bf16>(p);
    case PanelFormat::bf16_dot: return multiply_as<PanelFormat::bf16_dot>(p);
  }
}

}  // namespace
}  // namespace lathe::cpu
