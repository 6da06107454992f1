#pragma once

#include <algorithm>
#include <optional>

namespace lathe {

// When the next checkpoint is due by the clock. Times are seconds since the run began.
class SaveTimer {
 public:
  static constexpr double kUsualSeconds = 600;

  // 0 is never. Without a number, it is ten minutes, or as long as keeps saving under 1% of the time.
  explicit SaveTimer(std::optional<double> minutes) : minutes_(minutes) {}

  double interval() const { return minutes_ ? 60 * *minutes_ : std::max(kUsualSeconds, kRatio * cost_); }
  bool is_due(double now) const {
    return now >= retry_at_.value_or(interval() > 0 ? saved_at_ + interval() : now + 1);
  }
  double unsaved_seconds(double now) const { return now - saved_at_; }

  void saved(double start, double end) {
    cost_ = end - start;
    saved_at_ = end;
    retry_at_.reset();
  }
  // Attempts that fail take at most a tenth of the time.
  void failed(double start, double end) { retry_at_ = end + std::max(5.0, 10 * (end - start)); }

 private:
  static constexpr double kRatio = 120;

  std::optional<double> minutes_;
  double saved_at_ = 0, cost_ = 0;
  std::optional<double> retry_at_;
};

}  // namespace lathe
