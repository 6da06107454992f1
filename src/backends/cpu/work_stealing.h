#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "core/tensor.h"

namespace lathe::cpu {

// Schedules the indices of a parallel loop by work stealing. Each thread starts with its own contiguous
// range, so the rows that it wrote in the previous loop are still in its cache, and it knows what to
// prefetch. A thread that runs out steals from the end of another's range.
class WorkStealing {
 public:
  struct alignas(8) Range {
    int32_t begin, end;
  };

  explicit WorkStealing(int threads) : queues_(threads) {}

  static int64_t start(int64_t count, int64_t thread, int64_t threads) {
    return ceil_div(count * thread, threads);
  }

  // No range will cross a multiple of `batch`.
  void distribute(int64_t count, int64_t batch);
  // Empty once all is taken. The last batch of a thread's range goes one index at a time, so that threads
  // finish together.
  Range take(int thread);

 private:
  struct alignas(64) Queue {
    std::atomic<Range> left;
  };

  std::vector<Queue> queues_;
  int32_t batch_ = 1;
};

}  // namespace lathe::cpu
