#pragma once

#include <algorithm>

#include "backends/cpu/context.h"

// Gradients that are sums over rows. Each chunk of rows has sums of its own, which are then added in order,
// so that threads neither collide nor change the result.
namespace lathe::cpu {

constexpr int64_t kChunkRows = 32;

inline int64_t partial_bytes(int64_t rows, const Tensor& first, const Tensor& second,
                             int64_t chunk_rows = kChunkRows) {
  return ceil_div(rows, chunk_rows) * (first.size() + second.size()) * 4;
}

// Calls body(begin, end, d_first, d_second, thread), which adds to two optional gradients, as dense matrices.
// `partials` has partial_bytes().
template <class Body>
void for_chunks_with_sums(Context& c, float* partials, int64_t rows, const Tensor& first,
                          const Tensor& second, const Body& body, int64_t chunk_rows = kChunkRows) {
  const int64_t size = first.size() + second.size(), chunks = ceil_div(rows, chunk_rows);
  c.for_ranges(rows, chunk_rows, [&](int64_t begin, int64_t end, int thread) {
    float* sums = partials + begin / chunk_rows * size;
    std::fill_n(sums, size, 0.0f);
    body(begin, end, first ? sums : nullptr, second ? sums + first.size() : nullptr, thread);
  });
  // Threads divide the elements, and each adds at least 4,096 values.
  const int64_t grain = c.grain(size, 4096, round_up(4096 / std::max<int64_t>(chunks, 1) + 1, 16));
  c.for_ranges(size, grain, [&](int64_t begin, int64_t end, int) {
    for (int64_t at = begin, count = 0; at < end; at += count) {
      const Tensor& total = at < first.size() ? first : second;
      const int64_t index = at < first.size() ? at : at - first.size(), col = index % total.cols;
      float* to = total.row(index / total.cols) + col;
      count = std::min(end - at, total.cols - col);
      for (int64_t chunk = 0; chunk < chunks; ++chunk)
        c.simd.add(to, partials + chunk * size + at, count, to);
    }
  });
}

}  // namespace lathe::cpu
