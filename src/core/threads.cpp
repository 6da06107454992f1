#include "core/threads.h"

#include <sched.h>
#include <unistd.h>

#include <climits>
#include <cmath>
#include <fstream>
#include <span>
#include <utility>

#include "core/error.h"
#include "core/os/cgroup.h"
#include "core/os/launcher.h"
#include "core/progress.h"

namespace lathe {
namespace {

// Longer than the serial gaps inside a step, and far shorter than a scheduler's time slice.
constexpr double kSpinSeconds = 200e-6;

constexpr int32_t kStop = -1;

// What this thread has yet to prefetch.
thread_local std::span<const char> wanted;

void relax() {
  constexpr size_t kLine = 64, kAtOnce = 8 * kLine;
  if (wanted.size() >= kAtOnce) {
    for (size_t i = 0; i < kAtOnce; i += kLine) __builtin_prefetch(&wanted[i], 0, 2);
    wanted = wanted.subspan(kAtOnce);
    return;
  }
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

// Spins briefly, then sleeps, until done(value).
template <class Done>
void await(const std::atomic<int32_t>& value, double spin_seconds, Done done) {
  const Stopwatch clock;
  for (int round = 1;; ++round) {
    const int32_t seen = value.load(std::memory_order_acquire);
    if (done(seen)) return;
    if (round % 32 == 0 && clock.seconds() > spin_seconds) value.wait(seen);
    relax();
  }
}

void join_workers(std::vector<std::thread>& workers, std::atomic<int32_t>& unclaimed) {
  unclaimed = kStop;
  unclaimed.notify_all();
  for (std::thread& worker : workers) worker.join();
}

int cpus_in_mask(pid_t process) {
  cpu_set_t set;
  return sched_getaffinity(process, sizeof set, &set) == 0
             ? CPU_COUNT(&set)
             : static_cast<int>(std::thread::hardware_concurrency());
}

int cpu_quota() {
  int cpus = INT_MAX;
  for (const Path& folder : cgroup_folders("cpu")) {
    double quota = 0, period = 0;
    // No limit is "max" in version 2, which reads as 0, and -1 in version 1.
    if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
      std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
      std::ifstream(folder / "cpu.cfs_period_us") >> period;
    }
    if (quota > 0 && period > 0) cpus = std::min(cpus, static_cast<int>(std::ceil(quota / period)));
  }
  return cpus;
}

}  // namespace

int default_thread_count() {
  const int own = cpus_in_mask(0), ranks = local_ranks();
  // If a rank's affinity mask is narrower than its launcher's, the launcher has already divided the CPUs.
  const int share = std::max(own, cpus_in_mask(::getppid())) / ranks;
  return std::max(std::min({own, share, cpu_quota() / ranks}), 1);
}

ThreadPool::ThreadPool(int threads) {
  if (threads <= 0) threads = default_thread_count();
  // With more threads than CPUs, a spinning thread takes the CPU from a working one.
  spin_seconds_ = threads <= std::min(cpus_in_mask(0), cpu_quota()) ? kSpinSeconds : 0;
  workers_.reserve(threads - 1);
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { serve(thread); });
  } catch (const std::system_error& error) {
    join_workers(workers_, unclaimed_);
    fail(
        "only {} of {} threads could start: {}. Lower --threads, or raise the limits on processes and "
        "memory.",
        size(), threads, error.code().message());
  }
}

ThreadPool::~ThreadPool() { join_workers(workers_, unclaimed_); }

void ThreadPool::fetch_while_waiting(const void* first, int64_t bytes) {
  wanted = {static_cast<const char*>(first), static_cast<size_t>(bytes)};
}

void ThreadPool::run(int64_t count, const void* task, Invoke invoke) {
  task_ = task;
  invoke_ = invoke;
  count_ = count;
  unfinished_.store(static_cast<int32_t>(count), std::memory_order_relaxed);
  unclaimed_ = static_cast<int32_t>(count);
  if (team_) {
    team_arrivals_ = 0;
    const auto work = [](void* argument) {
      auto* pool = static_cast<ThreadPool*>(argument);
      pool->run_tasks(pool->team_arrivals_++);
    };
    team_(work, this, team_size_, 0);
  } else {
    unclaimed_.notify_all();
    run_tasks(0);
  }
  await(unfinished_, spin_seconds_, [](int32_t left) { return left == 0; });
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::run_tasks(int thread) {
  for (int32_t left = unclaimed_.load(std::memory_order_relaxed); left > 0;) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1, std::memory_order_acquire)) continue;
    const int64_t index = count_ - left;
    try {
      invoke_(task_, index, thread);
    } catch (...) {
      const std::lock_guard lock(failure_mutex_);
      if (!failure_ || index < failed_index_) {
        failure_ = std::current_exception();
        failed_index_ = index;
      }
    }
    if (unfinished_.fetch_sub(1) == 1) unfinished_.notify_one();
    left = unclaimed_.load(std::memory_order_relaxed);
  }
}

void ThreadPool::serve(int thread) {
  while (unclaimed_ != kStop) {
    await(unclaimed_, spin_seconds_, [](int32_t left) { return left != 0; });
    run_tasks(thread);
  }
}

}  // namespace lathe
