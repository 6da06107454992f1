#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace lathe {

// The CPUs this process may use: its affinity mask and cgroup quota, shared among local ranks.
int default_thread_count();

// Runs loops on several threads. A loop waits for its tasks and not for every worker, so a worker that is
// descheduled delays nobody. Only one loop may run at a time.
class ThreadPool {
 public:
  // The caller of for_each() is one of the `threads`. 0 means default_thread_count().
  explicit ThreadPool(int threads = 0);
  // Calls work(argument) once on each of up to `threads` threads, and waits: OpenMP's GOMP_parallel.
  using Team = void (*)(void (*work)(void*), void* argument, unsigned threads, unsigned flags);
  // Runs on OpenMP's threads and starts none. Idle OpenMP threads spin, and would slow a pool of our own.
  ThreadPool(int threads, Team team) : team_(team), team_size_(threads) {}
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int size() const { return team_ ? team_size_ : static_cast<int>(workers_.size()) + 1; }

  // Calls task(index, thread) for each index below `count`, handed out in rising order. `thread` is below
  // size(). If tasks throw, the rest still run and the exception of the lowest index is rethrown.
  template <class Task>
  void for_each(int64_t count, const Task& task) {
    if (count <= 1 || size() == 1) {
      for (int64_t i = 0; i < count; ++i) task(i, 0);
      return;
    }
    run(count, &task,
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

 private:
  using Invoke = void (*)(const void* task, int64_t index, int thread);

  void run(int64_t count, const void* task, Invoke invoke);
  void run_tasks(int thread);
  void serve(int thread);

  std::vector<std::thread> workers_;
  Team team_ = nullptr;
  int team_size_ = 0;
  std::atomic<int> team_arrivals_ = 0;
  double spin_seconds_ = 0;
  // The current loop. Only a thread that holds one of its tasks may read these.
  const void* task_ = nullptr;
  Invoke invoke_ = nullptr;
  int64_t count_ = 0;
  alignas(64) std::atomic<int32_t> unclaimed_ = 0;
  alignas(64) std::atomic<int32_t> unfinished_ = 0;
  std::mutex failure_mutex_;
  std::exception_ptr failure_;
  int64_t failed_index_ = 0;
};

}  // namespace lathe
