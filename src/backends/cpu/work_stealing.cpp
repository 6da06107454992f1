#include "backends/cpu/work_stealing.h"

#include <algorithm>

#include "core/threads.h"

namespace lathe::cpu {

void WorkStealing::reset() {
  for (Queue& queue : queues_) queue.left.store({0, 0}, std::memory_order_relaxed);
}

WorkStealing::Range WorkStealing::take(const Loop& loop, int thread, bool group_only) {
  const int threads = static_cast<int>(queues_.size()), first = thread / kGroup * kGroup,
            group = std::min(kGroup, threads - first);
  for (int distance = 0; distance < (group_only ? group : threads); ++distance) {
    const int owner =
        distance < group ? first + (thread - first + distance) % group : (first + distance) % threads;
    const Range range = take_from(loop, owner, distance == 0);
    if (range.begin < range.end) return range;
  }
  return {0, 0};
}

WorkStealing::Range WorkStealing::take_from(const Loop& loop, int owner, bool own) {
  const auto start = [&](int thread) {
    return static_cast<int32_t>(ThreadPool::share_start(loop.count, thread, std::ssize(queues_)));
  };
  const auto base = static_cast<int32_t>(loop.first_number), batch = static_cast<int32_t>(loop.batch);
  std::atomic<Range>& queue = queues_[owner].left;
  for (Range held = queue.load(std::memory_order_relaxed);;) {
    const Range left =
        held.begin < base ? Range{start(owner), start(owner + 1)} : Range{held.begin - base, held.end - base};
    if (left.begin == left.end || left.begin > loop.count) return {0, 0};
    const int32_t unit = left.end - left.begin > batch ? batch : 1;
    const int32_t cut = (own ? left.begin / unit + 1 : (left.end - 1) / unit) * unit;
    const Range front{left.begin, cut}, back{cut, left.end}, rest = own ? back : front;
    if (queue.compare_exchange_weak(held, {base + rest.begin, base + rest.end}, std::memory_order_relaxed))
      return own ? front : back;
  }
}

}  // namespace lathe::cpu
