#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <thread>
#include <vector>

namespace lathe {

// The CPUs this process may use: its affinity mask and cgroup quota, shared among local ranks.
int default_thread_count();

// Runs parallel regions, one at a time. A region waits only for the workers that have entered it, so one that
// is asleep or descheduled delays nobody. Each worker is started and joined through a cache line of its own.
class ThreadPool {
 public:
  // The caller of for_each() is one of the `threads`. 0 means default_thread_count().
  explicit ThreadPool(int threads = 0);
  // Calls work(argument) once on each of up to `threads` threads, and waits: OpenMP's GOMP_parallel.
  using Team = void (*)(void (*work)(void*), void* argument, unsigned threads, unsigned flags);
  // Runs on OpenMP's threads and starts none. Idle OpenMP threads spin, and would slow a pool of our own.
  ThreadPool(int threads, Team team) : size_(threads), team_(team) {}
  // next_task(thread) runs the task that this thread would take next, or returns false if none is left.
  using Simulator = std::function<void(const std::function<bool(int thread)>& next_task)>;
  // Starts no threads, and hands each loop to `simulator`. Tests use it to see how work divides among more
  // threads than the machine has.
  ThreadPool(int threads, Simulator simulator) : size_(threads), simulator_(std::move(simulator)) {}
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int size() const { return size_; }
  const Simulator& simulator() const { return simulator_; }

  // The first of `count` items that falls to `thread`, if they are divided evenly among `threads`.
  static constexpr int64_t share_start(int64_t count, int64_t thread, int64_t threads) {
    return (count * thread + threads - 1) / threads;
  }

  // Calls work(0), and meanwhile work(thread) on each worker that has a share of `count` items and arrives in
  // time. So any one call must be able to do all of the work. An exception of any call is rethrown.
  template <class Work>
  void parallel(int64_t count, const Work& work) {
    if (count <= 1 || size_ == 1) return work(0);
    run(count, &work, [](const void* w, int thread) { (*static_cast<const Work*>(w))(thread); });
  }

  // Calls task(index, thread) for each index below `count`, handed out in rising order from one counter,
  // which suits long tasks. `thread` is below size(). If tasks throw, the rest still run and the exception of
  // the lowest index is rethrown.
  template <class Task>
  void for_each(int64_t count, const Task& task) {
    if (count <= 1 || size_ == 1) {
      for (int64_t i = 0; i < count; ++i) task(i, 0);
      return;
    }
    run_in_order(count, &task,
                 [](const void* t, int64_t i, int thread) { (*static_cast<const Task*>(t))(i, thread); });
  }

  // Calls task(begin, end, thread) on pieces of [0, count) that are `grain` long, except the last.
  template <class Task>
  void for_ranges(int64_t count, int64_t grain, const Task& task) {
    for_each((count + grain - 1) / grain,
             [&](int64_t i, int thread) { task(i * grain, std::min(count, (i + 1) * grain), thread); });
  }

  // The calling thread will prefetch these bytes while it waits for other threads or for the next loop.
  static void fetch_while_waiting(const void* first, int64_t bytes);

  // Within a region: spins and then sleeps until `value` is not `old`, and returns it. Its writer must
  // notify.
  int32_t await_change(const std::atomic<int32_t>& value, int32_t old) const;
  // Only spins, for at most `seconds`. Returns whether it changed.
  bool spin_for_change(const std::atomic<int32_t>& value, int32_t old, double seconds) const;

 private:
  using InvokeWork = void (*)(const void* work, int thread);
  using InvokeTask = void (*)(const void* task, int64_t index, int thread);

  struct alignas(64) Mailbox {
    std::atomic<int32_t> state = 0;
    const void* work = nullptr;
    InvokeWork invoke = nullptr;
    std::exception_ptr failure;
  };

  void run(int64_t count, const void* work, InvokeWork invoke);
  void run_on_team(const void* work, InvokeWork invoke) const;
  void run_in_order(int64_t count, const void* task, InvokeTask invoke);
  void serve(int thread);
  void stop();

  int size_ = 1;
  Team team_ = nullptr;
  Simulator simulator_;
  double spin_seconds_ = 0;
  std::vector<Mailbox> mailboxes_;
  std::vector<std::thread> workers_;
  // Sleeping workers wait on this, so that one system call wakes them all.
  alignas(64) std::atomic<int32_t> regions_ = 0;
};

}  // namespace lathe
