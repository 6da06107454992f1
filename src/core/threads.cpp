#include "core/threads.h"

#include <sched.h>
#include <unistd.h>

#include <climits>
#include <cmath>
#include <fstream>
#include <mutex>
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

// The states of a mailbox.
constexpr int32_t kIdle = 0, kInvited = 1, kWorking = 2, kStop = 3;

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

// Keeps the exception of the lowest index.
class FirstFailure {
 public:
  template <class Call>
  void guard(int64_t index, const Call& call) {
    try {
      call();
    } catch (...) {
      const std::lock_guard lock(mutex_);
      if (failure_ && index_ < index) return;
      failure_ = std::current_exception();
      index_ = index;
    }
  }

  void rethrow() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  std::mutex mutex_;
  std::exception_ptr failure_;
  int64_t index_ = 0;
};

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

ThreadPool::ThreadPool(int threads)
    : size_(threads > 0 ? threads : default_thread_count()), mailboxes_(size_) {
  // With more threads than CPUs, a spinning thread takes the CPU from a working one.
  spin_seconds_ = size_ <= std::min(cpus_in_mask(0), cpu_quota()) ? kSpinSeconds : 0;
  workers_.reserve(size_ - 1);
  try {
    for (int thread = 1; thread < size_; ++thread) workers_.emplace_back([this, thread] { serve(thread); });
  } catch (const std::system_error& error) {
    stop();
    fail(
        "only {} of {} threads could start: {}. Lower --threads, or raise the limits on processes and "
        "memory.",
        workers_.size() + 1, size_, error.code().message());
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  for (Mailbox& mailbox : mailboxes_) mailbox.state = kStop;
  ++regions_;
  regions_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::fetch_while_waiting(const void* first, int64_t bytes) {
  wanted = {static_cast<const char*>(first), static_cast<size_t>(bytes)};
}

bool ThreadPool::spin_for_change(const std::atomic<int32_t>& value, int32_t old, double seconds) const {
  if (value.load(std::memory_order_acquire) != old) return true;
  const Stopwatch clock;
  for (int round = 1; value.load(std::memory_order_acquire) == old; ++round) {
    if (round % 32 == 0 && clock.seconds() > std::min(seconds, spin_seconds_)) return false;
    relax();
  }
  return true;
}

int32_t ThreadPool::await_change(const std::atomic<int32_t>& value, int32_t old) const {
  if (!spin_for_change(value, old, kSpinSeconds)) value.wait(old);
  return value.load(std::memory_order_acquire);
}

void ThreadPool::run(int64_t count, const void* work, InvokeWork invoke) {
  if (team_) return run_on_team(work, invoke);
  if (simulator_) return invoke(work, 0);
  const auto workers = std::span(mailboxes_).subspan(1);
  // One worker at a time would wait for each line in turn.
  for (const Mailbox& mailbox : workers) __builtin_prefetch(&mailbox, 1);
  const int64_t invited = std::min<int64_t>(count, size_);
  for (int64_t i = 1; i < invited; ++i) {
    Mailbox& mailbox = mailboxes_[i * size_ / invited];  // whose share holds item i
    mailbox.work = work;
    mailbox.invoke = invoke;
    mailbox.state.store(kInvited, std::memory_order_release);
  }
  ++regions_;
  regions_.notify_all();
  std::exception_ptr failure;
  try {
    invoke(work, 0);
  } catch (...) {
    failure = std::current_exception();
  }
  for (const Mailbox& mailbox : workers) __builtin_prefetch(&mailbox);
  for (Mailbox& mailbox : workers) {
    int32_t state = mailbox.state.load(std::memory_order_acquire);
    if (state == kInvited && mailbox.state.compare_exchange_strong(state, kIdle)) continue;
    if (state == kWorking) await_change(mailbox.state, kWorking);
    if (mailbox.failure) failure = std::exchange(mailbox.failure, nullptr);
  }
  if (failure) std::rethrow_exception(failure);
}

void ThreadPool::run_on_team(const void* work, InvokeWork invoke) const {
  FirstFailure failure;
  std::atomic<int> arrivals = 1;
  const std::thread::id caller = std::this_thread::get_id();
  auto member = [&] {
    const int thread = std::this_thread::get_id() == caller ? 0 : arrivals++;
    failure.guard(thread, [&] { invoke(work, thread); });
  };
  team_([](void* argument) { (*static_cast<decltype(member)*>(argument))(); }, &member, size_, 0);
  failure.rethrow();
}

void ThreadPool::run_in_order(int64_t count, const void* task, InvokeTask invoke) {
  FirstFailure failure;
  alignas(64) std::atomic<int64_t> next = 0;
  const auto next_task = [&](int thread) {
    if (next.load(std::memory_order_relaxed) >= count) return false;
    const int64_t index = next.fetch_add(1, std::memory_order_relaxed);
    if (index < count) failure.guard(index, [&] { invoke(task, index, thread); });
    return index < count;
  };
  if (simulator_) {
    simulator_(next_task);
  } else {
    parallel(count, [&](int thread) {
      while (next_task(thread)) {
      }
    });
  }
  failure.rethrow();
}

void ThreadPool::serve(int thread) {
  Mailbox& mailbox = mailboxes_[thread];
  while (true) {
    if (!spin_for_change(mailbox.state, kIdle, kSpinSeconds)) {
      const int32_t regions = regions_;
      if (mailbox.state == kIdle) regions_.wait(regions);
      continue;
    }
    int32_t state = kInvited;
    if (!mailbox.state.compare_exchange_strong(state, kWorking)) {
      if (state == kStop) return;
      continue;  // the region has ended without this thread
    }
    try {
      mailbox.invoke(mailbox.work, thread);
    } catch (...) {
      mailbox.failure = std::current_exception();
    }
    mailbox.state = kIdle;
    mailbox.state.notify_one();
  }
}

}  // namespace lathe
