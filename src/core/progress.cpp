#include "core/progress.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <mutex>

#include "core/interruption.h"
#include "core/os/terminal.h"

namespace lathe {
namespace {

constexpr double kBarInterval = 0.1;
constexpr double kLineInterval = 5;
constexpr int kBarWidth = 16;

std::mutex screen;
bool bar_is_showing = false, is_quiet = false;

void print(std::string_view text, bool as_bar) {
  const std::lock_guard lock(screen);
  if (is_quiet) return;
  const std::string line =
      fmt::format("{}{}{}", bar_is_showing ? "\r\x1b[K" : "", escape_controls(text), as_bar ? "" : "\n");
  std::fwrite(line.data(), 1, line.size(), stderr);
  bar_is_showing = as_bar;
}

size_t terminal_width() {
  winsize size{};
  return ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

void set_quiet(bool quiet) {
  const std::lock_guard lock(screen);
  is_quiet = quiet;
}

void note(std::string_view message) { print(message, false); }
void warn(std::string_view message) { print(fmt::format("warning: {}", message), false); }

std::string format_bytes(int64_t bytes) {
  const auto size = static_cast<double>(bytes);
  if (size >= 0x1p30) return fmt::format("{:.2f} GiB", size / 0x1p30);
  if (size >= 0x1p20) return fmt::format("{:.1f} MiB", size / 0x1p20);
  if (size >= 0x1p10) return fmt::format("{:.1f} KiB", size / 0x1p10);
  return fmt::format("{} B", bytes);
}

std::string format_count(int64_t count) {
  std::string digits = std::to_string(count);
  for (int at = static_cast<int>(digits.size()) - 3; at > (count < 0 ? 1 : 0); at -= 3)
    digits.insert(at, ",");
  return digits;
}

std::string format_duration(double seconds) {
  const auto whole = static_cast<int64_t>(seconds);
  if (whole < 3600) return fmt::format("{}:{:02}", whole / 60, whole % 60);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

Progress::Progress(std::string label, int64_t total, int64_t done)
    : label_(std::move(label)), total_(total), first_(done) {}

Progress::~Progress() {
  const std::lock_guard lock(screen);
  if (bar_is_showing) std::fputc('\n', stderr);
  bar_is_showing = false;
}

void Progress::update(int64_t done, std::string_view detail, bool as_line) {
  InterruptionScope::poll();
  const double now = clock_.seconds();
  const bool finished = total_ > 0 && done >= total_;
  if (finished_ || (now < next_print_ && !finished && !as_line)) return;
  finished_ = finished;
  const bool terminal = !as_line && ::isatty(STDERR_FILENO) != 0;
  next_print_ = now + (terminal ? kBarInterval : kLineInterval);

  std::string time;
  if (finished) {
    time = fmt::format("  took {}", format_duration(now));
  } else if (total_ > 0 && done > first_) {
    const double ahead = static_cast<double>(total_ - done) / static_cast<double>(done - first_);
    time = fmt::format("  {} left", format_duration(now * ahead));
  }
  if (!terminal) return print(fmt::format("{}: {}{}", label_, detail, time), false);

  const int64_t filled = total_ > 0 ? std::clamp<int64_t>(kBarWidth * done / total_, 0, kBarWidth) : 0;
  const std::string line =
      fmt::format("{} [{:<{}}]{}  {}", label_, std::string(filled, '='), kBarWidth, time, detail);
  // A line that wraps could not be erased.
  print(escape_controls(line).substr(0, terminal_width() - 1), true);
}

}  // namespace lathe
