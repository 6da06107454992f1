#pragma once

#include "backends/cpu/simd/product.h"

// Changes of type and layout.
namespace lathe::cpu {
namespace {

LATHE_INLINE Halves load_halves(const uint16_t* from, int64_t count) {
  if (count >= kLanes) return load<Halves>(from);
  Halves x{};
  __builtin_memcpy(&x, from, count * 2);
  return x;
}

void widen(const void* from, DType dtype, int64_t count, float* to) {
  each_vector(count, [&](auto at) {
    if (dtype == DType::f32) return at.put(to, at(static_cast<const float*>(from)));
    const Halves x = load_halves(static_cast<const uint16_t*>(from) + at.index, at.count);
    at.put(to, dtype == DType::f16 ? widen_f16(x) : low_halves(__builtin_convertvector(x, Bits)));
  });
}

void narrow_to_bf16(const float* from, int64_t count, void* to) {
  each_vector(count, [&](auto at) {
    const Halves x = __builtin_convertvector(round_to_bf16(at(from)), Halves);
    __builtin_memcpy(static_cast<uint16_t*>(to) + at.index, &x, at.count * 2);
  });
}

void round_to_f16(const float* from, int64_t count, float* to) {
  each_vector(count, [&](auto at) { at.put(to, widen_f16(narrow_f16(at(from)))); });
}

void transpose(const void* from, int64_t from_row, int64_t rows, int64_t cols, void* to, int64_t to_row) {
  const auto source = [=](int64_t i, int64_t j) {
    return static_cast<const char*>(from) + 4 * (i * from_row + j);
  };
  const auto target = [=](int64_t i, int64_t j) { return static_cast<char*>(to) + 4 * (j * to_row + i); };
  const int64_t whole_rows = rows / 4 * 4, whole_cols = cols / 4 * 4;
  // 16 rows at a time, so that each cache line of the result is written whole.
  for (int64_t band = 0; band < whole_rows; band += 16) {
    for (int64_t j = 0; j < whole_cols; j += 4) {
      for (int64_t i = band; i < least(band + 16, whole_rows); i += 4) {
        const Quad r0 = load<Quad>(source(i, j)), r1 = load<Quad>(source(i + 1, j));
        const Quad r2 = load<Quad>(source(i + 2, j)), r3 = load<Quad>(source(i + 3, j));
        const Quad t0 = __builtin_shufflevector(r0, r1, 0, 4, 1, 5),
                   t1 = __builtin_shufflevector(r0, r1, 2, 6, 3, 7);
        const Quad t2 = __builtin_shufflevector(r2, r3, 0, 4, 1, 5),
                   t3 = __builtin_shufflevector(r2, r3, 2, 6, 3, 7);
        store(target(i, j), __builtin_shufflevector(t0, t2, 0, 1, 4, 5));
        store(target(i, j + 1), __builtin_shufflevector(t0, t2, 2, 3, 6, 7));
        store(target(i, j + 2), __builtin_shufflevector(t1, t3, 0, 1, 4, 5));
        store(target(i, j + 3), __builtin_shufflevector(t1, t3, 2, 3, 6, 7));
      }
    }
  }
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = i < whole_rows ? whole_cols : 0; j < cols; ++j)
      store(target(i, j), load<uint32_t>(source(i, j)));
  }
}

void widen_panel(const void* from, int64_t k, float* to) {
  const auto* pairs = static_cast<const uint32_t*>(from);
  for (; k > 0; k -= 2, pairs += kPanelWidth, to += 2 * kPanelWidth) {
    for (int j = 0; j < kPanelWidth; j += kLanes) {
      if (j % 16 == 0) __builtin_prefetch(pairs + j + kPrefetchBytes / 2);
      store(to + j, low_halves(load<Bits>(pairs + j)));
      store(to + kPanelWidth + j, high_halves(load<Bits>(pairs + j)));
    }
  }
}

// Packs `count` steps from a block of f32 values.
void store_steps(const float (*block)[kPanelWidth], int64_t count, PanelFormat format, char* to) {
  for (int64_t k = 0; k < count; k += format == PanelFormat::bf16 ? 2 : 1) {
    for (int j = 0; j < kPanelWidth;
         j += kLanes, to += format == PanelFormat::f16 ? sizeof(Halves) : sizeof(Vec)) {
      if (format == PanelFormat::f32) {
        store(to, load(&block[k][j]));
      } else if (format == PanelFormat::f16) {
        store(to, narrow_f16(load(&block[k][j])));
      } else {
        const Bits high = k + 1 < count ? round_to_bf16(load(&block[k + 1][j])) << 16 : Bits{};
        store(to, round_to_bf16(load(&block[k][j])) | high);
      }
    }
  }
}

void pack(const Packing& p) {
  constexpr int64_t kSteps = 32;  // of k at a time: a block of at most 8 KiB
  const int64_t element = p.dtype == DType::f32 ? 4 : 2;
  const auto source = [&](int64_t k, int64_t n) {
    return static_cast<const char*>(p.b) + element * (k * p.k_stride + n * p.n_stride);
  };
  const auto pack_block = [&](int64_t k, int64_t n) {
    const int64_t steps = least(kSteps, p.k - k), columns = least(kPanelWidth, p.n - n);
    const int64_t packed_element = p.format == PanelFormat::f32 ? 4 : 2;
    char* to =
        static_cast<char*>(p.panels) + n / kPanelWidth * p.panel_bytes + k * kPanelWidth * packed_element;
    const bool same_type = (p.dtype == DType::f32 && p.format == PanelFormat::f32) ||
                           (p.dtype == DType::bf16 && p.format == PanelFormat::bf16);
    if (same_type && p.k_stride == 1 && columns == kPanelWidth && steps % 2 == 0 && p.n_stride % 2 == 0) {
      // Two bf16 neighbours in a row are already the word that the panel wants.
      return transpose(source(k, n), p.n_stride * element / 4, columns, steps * element / 4, to, kPanelWidth);
    }
    alignas(64) float block[kSteps][kPanelWidth], turned[kPanelWidth][kSteps];
    if (columns < kPanelWidth) __builtin_memset(block, 0, sizeof block);
    if (p.n_stride == 1) {
      for (int64_t i = 0; i < steps; ++i) widen(source(k + i, n), p.dtype, columns, block[i]);
    } else {
      for (int64_t j = 0; j < columns; ++j) widen(source(k, n + j), p.dtype, steps, turned[j]);
      transpose(turned, kSteps, columns, steps, block, kPanelWidth);
    }
    store_steps(block, steps, p.format, to);
  };
  // Follow the source's rows.
  if (p.n_stride == 1) {
    for (int64_t k = 0; k < p.k; k += kSteps) {
      for (int64_t n = 0; n < p.n; n += kPanelWidth) pack_block(k, n);
    }
  } else {
    for (int64_t n = 0; n < p.n; n += kPanelWidth) {
      for (int64_t k = 0; k < p.k; k += kSteps) pack_block(k, n);
    }
  }
}

}  // namespace
}  // namespace lathe::cpu
