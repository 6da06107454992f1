#include "core/progress.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <mutex>
#include <vector>

#include "core/interruption.h"
#include "core/os/terminal.h"

namespace lathe {
namespace {

constexpr double kBarInterval = 0.1;
constexpr double kLineInterval = 5;
constexpr int kBarWidth = 16;
constexpr std::string_view kGap = "  ";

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

// The fields of `detail` lie between double spaces, the most useful first. Where the line would pass
// `columns`, it keeps two of them, then the time, the speed, the label, the bar and the other fields, each
// whole.
std::string fitted_line(const std::string& label, const std::string& bar, const std::string& time,
                        std::string_view detail, size_t columns) {
  enum Use : uint8_t { kLeading, kTime, kSpeed, kLabel, kBar, kOther };
  struct Part {
    std::string text;
    Use use;
    bool is_shown = false;
  };
  std::vector<Part> parts = {{label, kLabel}, {bar, kBar}, {time, kTime}};
  for (size_t at = 0, index = 0; at < detail.size(); ++index) {
    const std::string_view field = detail.substr(at, detail.find(kGap, at) - at);
    parts.push_back({std::string(field), index < 2                     ? kLeading
                                         : field.ends_with("tokens/s") ? kSpeed
                                                                       : kOther});
    at += field.size() + kGap.size();
  }
  const auto joined = [&] {
    std::string line;
    for (const Part& part : parts) {
      if (!part.is_shown || part.text.empty()) continue;
      if (!line.empty()) line += part.use == kBar ? " " : kGap;
      line += part.text;
    }
    std::replace_if(
        line.begin(), line.end(), [](char c) { return c == '\n' || c == '\t'; }, ' ');
    return escape_controls(line);
  };
  for (const Use use : {kLeading, kTime, kSpeed, kLabel, kBar, kOther}) {
    for (Part& part : parts) {
      if (part.use != use) continue;
      const bool is_alone = joined().empty();
      part.is_shown = true;
      const std::string line = joined();
      const std::string_view fitting = cut_to_columns(line, columns);
      if (fitting.size() == line.size()) continue;
      if (is_alone) return std::string(fitting);
      part.is_shown = false;
      break;
    }
  }
  return joined();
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
    time = fmt::format("took {}", format_duration(now));
  } else if (total_ > 0 && done > first_) {
    const double ahead = static_cast<double>(total_ - done) / static_cast<double>(done - first_);
    time = fmt::format("{} left", format_duration(now * ahead));
  }
  if (!terminal)
    return print(fmt::format("{}: {}{}{}", label_, detail, time.empty() ? "" : kGap, time), false);

  const int64_t filled = total_ > 0 ? std::clamp<int64_t>(kBarWidth * done / total_, 0, kBarWidth) : 0;
  const std::string bar = fmt::format("[{:<{}}]", std::string(filled, '='), kBarWidth);
  // A line that wraps could not be erased. The width is read each time, as the window may have been resized.
  print(fitted_line(label_, bar, time, detail, terminal_width() - 1), true);
}

}  // namespace lathe
