#pragma once

#include "backends/cpu/simd/layout.h"

// Packs a matmul's B operand into panels.
namespace lathe::cpu {
namespace {

template <PanelFormat kFormat>
constexpr int kStepRows = kFormat == PanelFormat::bf16 ? 2 : 1;

// Where a panel holds row `k`, from column `n` on. For bf16, `k` is even.
template <PanelFormat kFormat>
LATHE_INLINE char* panel_address(const PackArgs& p, int64_t k, int64_t n) {
  return static_cast<char*>(p.panels) + n / kPanelWidth * p.panel_bytes +
         (k / kStepRows<kFormat> * kPanelVectors + n % kPanelWidth / kLanes) * kVectorBytes<kFormat>;
}

template <PanelFormat kFormat>
LATHE_INLINE void store_in_panel(char* to, Vec x) {
  kFormat == PanelFormat::f16 ? store(to, narrow_f16(x)) : store(to, x);
}

// Rows that are read side by side: few enough for the hardware prefetcher to track each.
constexpr int kPackRows = 8;

// Packs b[k : k + rows, n : n + cols], at most kPackRows rows of one panel, from a source whose rows are
// those of b.
template <PanelFormat kFormat>
LATHE_INLINE void pack_rows(const PackArgs& p, DType dtype, int64_t k, int64_t n, int64_t rows,
                            int64_t cols) {
  const int64_t element = dtype == DType::f32 ? 4 : 2, row_bytes = p.k_stride * element;
  const char* from = static_cast<const char*>(p.b) + k * row_bytes + n * element;
  char* to = panel_address<kFormat>(p, k, n);
  for (int64_t i = 0; i < rows; i += kStepRows<kFormat>) {
    for (int j = 0; j < kPanelWidth; j += kLanes, to += kVectorBytes<kFormat>) {
      const auto row_at = [=](int64_t row) __attribute__((always_inline)) {
        prefetch_to_l2(from + (row + kPackRows) * row_bytes + j * element);
        return load_as_f32(from + row * row_bytes + j * element, dtype, row < rows ? cols - j : 0);
      };
      store_in_panel<kFormat>(
          to, kFormat == PanelFormat::bf16 ? interleave_bf16(row_at(i), row_at(i + 1)) : row_at(i));
    }
  }
}

// The same for at most kLanes steps of kLanes columns, from a source whose rows are the columns of b.
template <PanelFormat kFormat>
LATHE_INLINE void pack_square(const PackArgs& p, DType dtype, int64_t k, int64_t n, int64_t rows,
                              int64_t cols) {
  const int64_t element = dtype == DType::f32 ? 4 : 2, column_bytes = p.n_stride * element;
  const char* from = static_cast<const char*>(p.b) + n * column_bytes + k * element;
  Vec square[kLanes];
  for (int j = 0; j < kLanes; ++j, from += column_bytes) {
    const auto part_at = [=](int64_t row) __attribute__((always_inline)) {
      prefetch_to_l2(from + kLanes * column_bytes + row * element);
      return load_as_f32(from + row * element, dtype, j < cols ? rows - row : 0);
    };
    square[j] = kFormat == PanelFormat::bf16 ? join_bf16(part_at(0), part_at(kLanes)) : part_at(0);
  }
  transpose_vectors(square);
  char* to = panel_address<kFormat>(p, k, n);
  for (int i = 0; i < kLanes && i * kStepRows<kFormat> < rows; ++i)
    store_in_panel<kFormat>(to + i * kPanelVectors * kVectorBytes<kFormat>, square[i]);
}

// Follows the source's rows. Whole blocks of the sources that training packs at every step get code without
// bounds checks.
template <PanelFormat kFormat>
void pack_as(const PackArgs p) {
  const bool f32 = p.dtype == DType::f32, bf16 = kFormat == PanelFormat::bf16 && p.dtype == DType::bf16;
  if (p.n_stride == 1) {
    for (int64_t k = 0; k < p.k; k += kPackRows) {
      for (int64_t n = 0; n < p.n; n += kPanelWidth) {
        const bool whole = k + kPackRows <= p.k && n + kPanelWidth <= p.n;
        if (whole && f32) {
          pack_rows<kFormat>(p, DType::f32, k, n, kPackRows, kPanelWidth);
        } else if (whole && bf16) {
          pack_rows<kFormat>(p, DType::bf16, k, n, kPackRows, kPanelWidth);
        } else {
          pack_rows<kFormat>(p, p.dtype, k, n, min_of(kPackRows, p.k - k), p.n - n);
        }
      }
    }
    return;
  }
  constexpr int64_t kRows = kStepRows<kFormat> * kLanes;
  for (int64_t n = 0; n < p.n || n % kPanelWidth != 0; n += kLanes) {
    for (int64_t k = 0; k < p.k; k += kRows) {
      f32&& k + kRows <= p.k&& n + kLanes <= p.n ? pack_square<kFormat>(p, DType::f32, k, n, kRows, kLanes)
                                                 : pack_square<kFormat>(p, p.dtype, k, n, p.k - k, p.n - n);
    }
  }
}

void pack(const PackArgs& p) {
  if (p.format == PanelFormat::f32) return pack_as<PanelFormat::f32>(p);
  p.format == PanelFormat::f16 ? pack_as<PanelFormat::f16>(p) : pack_as<PanelFormat::bf16>(p);
}

// A source word holds two columns of b, and a word of the result two rows. So pairs of words first swap
// halves.
void transpose_panels(const PanelTransposeArgs& args) {
  constexpr int64_t kStepBytes = 4 * kPanelWidth;
  constexpr std::make_integer_sequence<int, kLanes> kAll;
  const PanelTransposeArgs t = args;
  for (int64_t k = 0; k < t.k; k += 2 * kLanes) {
    const char* source = static_cast<const char*>(t.from) + (t.first + k) / kPanelWidth * t.from_panel_bytes +
                         (t.first + k) % kPanelWidth * 4;
    for (int64_t n = 0; n < t.n || n % kPanelWidth != 0; n += kLanes) {
      Vec square[kLanes];
#pragma GCC unroll 8
      for (int j = 0; j < kLanes; j += 2) {
        const char* from = source + (n + j) / 2 * kStepBytes;
        // The rest of these steps is read next, from the cache.
        for (int64_t line = 0; line < kStepBytes; line += 64) prefetch_to_l2(from + kPanelAheadBytes + line);
        const bool exists = n + j < t.n;
        const Bits a = exists ? load<Bits>(from) : Bits{}, b = exists ? load<Bits>(from + sizeof a) : Bits{};
        const Bits even = every_other<0>(a, b, kAll), odd = every_other<1>(a, b, kAll);
        square[j] = as_floats((even & 0xffff) | odd << 16);
        square[j + 1] = as_floats(even >> 16 | (odd & 0xffff0000));
      }
      transpose_vectors(square);
      char* to = static_cast<char*>(t.panels) + n / kPanelWidth * t.panel_bytes + k / 2 * kStepBytes +
                 n % kPanelWidth * 4;
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        if (k + 2 * i < t.k) store(to + i * kStepBytes, square[i]);
      }
    }
  }
}

}  // namespace
}  // namespace lathe::cpu
