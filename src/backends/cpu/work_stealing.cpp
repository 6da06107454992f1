#include "backends/cpu/work_stealing.h"

namespace lathe::cpu {

void WorkStealing::distribute(int64_t count, int64_t batch) {
  const int64_t threads = std::ssize(queues_);
  const auto of = [&](int64_t thread) { return static_cast<int32_t>(start(count, thread, threads)); };
  batch_ = static_cast<int32_t>(batch);
  for (int64_t thread = 0; thread < threads; ++thread)
    queues_[thread].left.store({of(thread), of(thread + 1)}, std::memory_order_relaxed);
}

WorkStealing::Range WorkStealing::take(int thread) {
  for (size_t distance = 0; distance < queues_.size(); ++distance) {
    std::atomic<Range>& queue = queues_[(thread + distance) % queues_.size()].left;
    for (Range left = queue.load(std::memory_order_relaxed); left.begin < left.end;) {
      const int32_t unit = left.end - left.begin > batch_ ? batch_ : 1;
      const bool own = distance == 0;
      const int32_t cut = (own ? left.begin / unit + 1 : (left.end - 1) / unit) * unit;
      const Range front{left.begin, cut}, back{cut, left.end};
      if (queue.compare_exchange_weak(left, own ? back : front, std::memory_order_relaxed))
        return own ? front : back;
    }
  }
  return {0, 0};
}

}  // namespace lathe::cpu
