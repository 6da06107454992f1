#pragma once

#include <algorithm>

#include "backends/cpu/context.h"

// Gradients that are sums over rows. Each chunk of rows has sums of its own, which are then added in order,
// so that threads neither collide nor change the result.
namespace lathe::cpu {

constexpr int64_t kChunkRows = 32;

inline int64_t partial_bytes(int64_t rows, const Tensor& first, const Tensor& second) {
  return ceil_div(rows, kChunkRows) * (first.size() + second.size()) * 4;
}

// Calls body(begin, end, d_first, d_second, thread), which adds to two optional gradients, as dense matrices.
// `partials` has partial_bytes().
template <class Body>
void for_chunks_with_sums(Context& c, float* partials, int64_t rows, const Tensor& first,
                          const Tensor& second, const Body& body) {
  const int64_t size = first.size() + second.size();
  c.for_ranges(rows, kChunkRows, [&](int64_t begin, int64_t end, int thread) {
    float* sums = partials + begin / kChunkRows * size;
    std::fill_n(sums, size, 0.0f);
    body(begin, end, first ? sums : nullptr, second ? sums + first.size() : nullptr, thread);
  });
  const float* sums = partials;
  for (int64_t chunk = 0; chunk < ceil_div(rows, kChunkRows); ++chunk) {
    for (const Tensor& total : {first, second}) {
      for (int64_t row = 0; row < total.rows; ++row, sums += total.cols)
        c.simd.add(total.row(row), sums, total.cols, total.row(row));
    }
  }
}

}  // namespace lathe::cpu
