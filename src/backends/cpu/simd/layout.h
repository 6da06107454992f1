#pragma once

#include "backends/cpu/simd/matmul.h"
#include "backends/cpu/simd/shuffles.h"

// Changes of type and layout.
namespace lathe::cpu {
namespace {

// The prefetch distance of conversions.
constexpr int kAheadWords = 512;

LATHE_INLINE Halves load_halves(const uint16_t* from, int64_t count) {
  if (count >= kLanes) return load<Halves>(from);
  Halves x{};
  __builtin_memcpy(&x, from, count * 2);
  return x;
}

// The first `count` values, and zeros after them.
LATHE_INLINE Vec load_as_f32(const void* from, DType dtype, int64_t count) {
  if (count <= 0) return Vec{};
  if (dtype == DType::f32) return count >= kLanes ? load(from) : load_first(from, count);
  const Halves x = load_halves(static_cast<const uint16_t*>(from), count);
  return dtype == DType::f16 ? widen_f16(x) : widen_bf16(x);
}

void widen(const void* from, DType dtype, int64_t count, float* to) {
  if (dtype == DType::bf16)
    return each_vector(count, [=](auto at) { at.put(to, read_at(at, static_cast<const uint16_t*>(from))); });
  const int64_t element = dtype == DType::f32 ? 4 : 2;
  each_vector(count, [&](auto at) {
    at.put(to, load_as_f32(static_cast<const char*>(from) + at.index * element, dtype, at.count));
  });
}

void narrow_to_bf16(const float* from, int64_t count, void* to) {
  each_vector(count, [=](auto at) {
    __builtin_prefetch(from + at.index + kAheadWords);
    write_at(at, static_cast<uint16_t*>(to), at(from));
  });
}

void round_to_f16(const float* from, int64_t count, float* to) {
  each_vector(count, [&](auto at) { at.put(to, widen_f16(narrow_f16(at(from)))); });
}

// to[j, i] = word j of row_at(i), for a square of kLanes of which `rows` by `cols` are stored.
template <class RowAt>
LATHE_INLINE void transpose_square(RowAt row_at, int64_t rows, int64_t cols, float* to, int64_t to_row) {
  Vec square[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) square[i] = i < rows ? row_at(i) : Vec{};
  transpose_vectors(square);
#pragma GCC unroll 16
  for (int j = 0; j < kLanes; ++j) {
    if (j < cols)
      rows >= kLanes ? store(to + j * to_row, square[j]) : store_first(to + j * to_row, square[j], rows);
  }
}

void transpose(const void* from, int64_t from_row, int64_t rows, int64_t cols, void* to, int64_t to_row) {
  if (rows == 1) {  // a decoded token's key; masked stores are slow on some CPUs
    for (int64_t j = 0; j < cols; ++j)
      store(static_cast<float*>(to) + j * to_row, load<uint32_t>(static_cast<const float*>(from) + j));
    return;
  }
  for (int64_t i = 0; i < rows; i += kLanes) {
    const float* strip = static_cast<const float*>(from) + i * from_row;
    each_vector(cols, [=](auto at) {
      const auto row_at = [=](int row) {
        prefetch_to_l2(strip + (kLanes + row) * from_row + at.index);
        return at(strip + row * from_row);
      };
      transpose_square(row_at, rows - i, at.count, static_cast<float*>(to) + at.index * to_row + i, to_row);
    });
  }
}

void transpose_to_bf16(const float* from, int64_t from_row, int64_t rows, int64_t cols, void* to,
                       int64_t to_row) {
  for (int64_t i = 0; i < rows; i += 2 * kLanes) {
    each_vector(cols, [=](auto at) {
      const auto pair_at = [=](int pair) {
        const int64_t row = i + 2 * pair;
        const float* first = from + row * from_row;
        prefetch_to_l2(first + 2 * kLanes * from_row + at.index);
        prefetch_to_l2(first + (2 * kLanes + 1) * from_row + at.index);
        return interleave_bf16(at(first), row + 1 < rows ? at(first + from_row) : Vec{});
      };
      transpose_square(pair_at, (rows - i + 1) / 2, at.count,
                       static_cast<float*>(to) + at.index * to_row + i / 2, to_row);
    });
  }
}

void widen_panel(const void* from, int64_t k, float* to) {
  const auto* pairs = static_cast<const uint32_t*>(from);
  for (; k > 0; k -= 2, pairs += kPanelWidth, to += 2 * kPanelWidth) {
    for (int j = 0; j < kPanelWidth; j += kLanes) {
      if (j % 16 == 0) __builtin_prefetch(pairs + j + kAheadWords);
      store(to + j, low_halves(load<Bits>(pairs + j)));
      store(to + kPanelWidth + j, high_halves(load<Bits>(pairs + j)));
    }
  }
}

}  // namespace
}  // namespace lathe::cpu
