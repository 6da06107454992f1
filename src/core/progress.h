#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace lathe {

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

// Silences notes, warnings and progress, for a rank that would only repeat the first one.
void set_quiet(bool quiet);

// One line on stderr, clear of any progress bar.
void note(std::string_view message);
void warn(std::string_view message);

std::string format_bytes(int64_t bytes);      // "1.25 GiB"
std::string format_count(int64_t count);      // "1,234,567"
std::string format_duration(double seconds);  // "3:07"

// Progress on stderr: a bar with the time left on a terminal, a plain line now and then elsewhere.
class Progress {
 public:
  // `done` is work finished earlier, which says nothing about the rate.
  Progress(std::string label, int64_t total, int64_t done = 0);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  // `detail` says where the work stands, such as "step 3/60  loss 1.52".
  // With `as_line`, it is printed as a plain line now.
  void update(int64_t done, std::string_view detail, bool as_line = false);

 private:
  std::string label_;
  int64_t total_;
  int64_t first_;
  Stopwatch clock_;
  double next_print_ = 0;
  bool finished_ = false;
};

}  // namespace lathe
