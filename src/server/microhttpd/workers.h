#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <system_error>
#include <thread>

namespace lathe::server {

// Threads that end when no task is left. A pool's would each keep a stack and a store of freed memory.
class Workers {
 public:
  explicit Workers(int most) : most_(most) {}

  // Never waits. False if the task was dropped, because no thread runs and the system gives none.
  bool add(std::function<void()> task) {
    const std::lock_guard lock(mutex_);
    if (live_ < most_) {
      try {
        std::thread([this] { work(); }).detach();
        ++live_;
      } catch (const std::system_error&) {
        if (live_ == 0) return false;
      }
    }
    tasks_.push_back(std::move(task));
    return true;
  }

  void wait() {
    std::unique_lock lock(mutex_);
    ended_.wait(lock, [&] { return live_ == 0; });
  }

 private:
  void work() {
    std::unique_lock lock(mutex_);
    while (!tasks_.empty()) {
      std::function<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task();
      task = nullptr;
      lock.lock();
    }
    --live_;
    ended_.notify_all();
  }

  const int most_;
  int live_ = 0;
  std::deque<std::function<void()>> tasks_;
  std::mutex mutex_;
  std::condition_variable ended_;
};

}  // namespace lathe::server
