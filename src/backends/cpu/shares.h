#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "core/tensor.h"

namespace lathe::cpu {

// Deals out the indices of a loop. Each thread has a stretch of its own, so it finds in its cache the rows
// that it wrote in the loop before, and knows what to prefetch. A thread that runs out takes from the others'
// ends.
class Shares {
 public:
  struct alignas(8) Range {
    int32_t begin, end;
  };

  explicit Shares(int threads) : shares_(threads) {}

  static int64_t start(int64_t count, int64_t thread, int64_t threads) {
    return ceil_div(count * thread, threads);
  }

  // No range will cross a multiple of `batch`.
  void deal(int64_t count, int64_t batch);
  // Empty once all is taken. A stretch's last batch goes one index at a time, so that threads finish
  // together.
  Range take(int thread);

 private:
  struct alignas(64) Share {
    std::atomic<Range> left;
  };

  std::vector<Share> shares_;
  int32_t batch_ = 1;
};

}  // namespace lathe::cpu
