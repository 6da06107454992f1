#pragma once

#include <functional>
#include <utility>

namespace lathe {

// While one exists, work that reports progress on its thread also calls `poll`, which may throw to end it.
class InterruptionScope {
 public:
  explicit InterruptionScope(const std::function<void()>& poll) : outer_(std::exchange(poll_, &poll)) {}
  InterruptionScope(const InterruptionScope&) = delete;
  InterruptionScope& operator=(const InterruptionScope&) = delete;
  ~InterruptionScope() { poll_ = outer_; }

  static void poll() {
    if (poll_ && *poll_) (*poll_)();
  }

 private:
  static inline thread_local const std::function<void()>* poll_ = nullptr;
  const std::function<void()>* outer_;
};

}  // namespace lathe
