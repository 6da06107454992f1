#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <mutex>
#include <vector>

#include "dist/ranks.h"
#include "runtime/batch.h"
#include "runtime/cache/kv_cache.h"

namespace lathe {

// Keeps the ranks of a tensor group in step while they decode. The first rank schedules, samples and keeps
// the cache's tables. It broadcasts each batch, with the pages to copy first, and the others only run it. So
// no clock, client or grammar can make them disagree.
class Lockstep {
 public:
  using RunBatch = std::function<void(int32_t adapter, const Batch& batch)>;
  using Signal = std::function<bool()>;

  // `group` may be one rank.
  Lockstep(Ranks& group, KvCache& cache, RunBatch run_batch);
  Lockstep(const Lockstep&) = delete;
  Lockstep& operator=(const Lockstep&) = delete;

  // Every rank calls it. The first runs `work`, and the others run the model whenever that does. `work` may
  // idle for any time, but must make no collective call that needs those others. They ask `should_stop`.
  void on_first_rank(const std::function<void()>& work, const Signal& should_stop = {});

  // These two are for `work`. The first runs the batch on all ranks.
  void run(int32_t adapter, const Batch& batch);
  // Whether another rank was told to stop, or has failed. on_first_rank() throws that failure in the end.
  bool must_stop() const { return must_stop_; }

 private:
  void lead(const std::function<void()>& work);
  void follow(const Signal& should_stop);
  // Calls `talk` while no other thread does. If it throws, the ranks are out of step for good.
  void with_others(const std::function<void()>& talk);

  Ranks& group_;
  KvCache& cache_;
  RunBatch run_batch_;
  std::vector<int32_t> copies_;  // since the last batch: kind, to and from of each
  bool is_leading_ = false;
  std::mutex mutex_;
  std::exception_ptr failure_;
  std::atomic<bool> must_stop_ = false;
};

}  // namespace lathe
