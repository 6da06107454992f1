#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

namespace lathe::cpu {

// Schedules the indices of parallel loops by work stealing. Each thread starts with its own contiguous range,
// so the rows that it wrote in the previous loop are still in its cache, and it knows what to prefetch. A
// thread that runs out steals from the end of another's range.
//
// Several loops may follow one reset(). Their indices are numbered on from one to the next, so a queue shows
// which loop it was last used in, and whoever first takes from it in a new loop also refills it.
class WorkStealing {
 public:
  struct alignas(8) Range {
    int32_t begin, end;
  };

  // No range will cross a multiple of `batch`.
  struct Loop {
    int64_t count = 0, batch = 1, first_number = 1;

    Loop followed_by(int64_t next_count, int64_t next_batch) const {
      return {next_count, next_batch, first_number + count + 1};
    }
  };

  // Threads steal within their group first, since neighbours are likely to share a cache.
  static constexpr int kGroup = 8;

  explicit WorkStealing(int threads) : queues_(threads) {}

  void reset();
  // Empty once all is taken, or with `group_only` all of the thread's group. The last batch of a thread's
  // range goes one index at a time, so that threads finish together. A loop may start only once all of the
  // one before is taken.
  Range take(const Loop& loop, int thread, bool group_only = false);

 private:
  struct alignas(64) Queue {
    std::atomic<Range> left;
  };

  Range take_from(const Loop& loop, int owner, bool own);

  std::vector<Queue> queues_;
};

}  // namespace lathe::cpu
