#pragma once

#include <algorithm>
#include <optional>

namespace lathe {

// When the next checkpoint is due by the clock. Times are seconds since this process began the run.
class SaveTimer {
 public:
  static constexpr double kUsualSeconds = 600;

  // 0 is never. Without a number, it is ten minutes, or as long as keeps saving under 1% of the run's time.
  explicit SaveTimer(std::optional<double> minutes) : minutes_(minutes) {}

  double interval() const { return minutes_ ? 60 * *minutes_ : std::max(kUsualSeconds, kRatio * cost_); }
  double unsaved_seconds(double now) const { return now - saved_at_; }

  // `end` is when the run is expected to finish.
  bool is_due(double now, double end) const {
    if (retry_at_) return now >= *retry_at_;
    // A run that has checkpoints ends with one, so there must be time for two.
    const bool is_affordable = minutes_ || spent_ + 2 * cost_ < kShare * end;
    return interval() > 0 && unsaved_seconds(now) >= interval() && is_affordable;
  }

  bool lacks_cost() const { return !minutes_ && cost_ == 0; }
  void expect_cost(double seconds) { cost_ = seconds; }

  void saved(double start, double end) {
    spent_ += cost_ = end - start;
    saved_at_ = end;
    retry_at_.reset();
  }
  // Attempts that fail take at most a tenth of the time.
  void failed(double start, double end) { retry_at_ = end + std::max(5.0, 10 * (end - start)); }

 private:
  static constexpr double kShare = 0.01;
  static constexpr double kRatio =
      1.2 / kShare;  // of the interval to the cost, with a margin for slower saves

  std::optional<double> minutes_;
  double saved_at_ = 0, cost_ = 0, spent_ = 0;
  std::optional<double> retry_at_;
};

}  // namespace lathe
