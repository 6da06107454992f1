#include "server/request_log.h"

#include <fmt/format.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <mutex>

#include "text/utf8.h"

namespace lathe::server {

LogLine::LogLine(const HttpCall& call, bool is_wanted) {
  if (!is_wanted) return;
  call_ = repair_utf8(call.client + " " + call.method.substr(0, 20) + " " + call.path.substr(0, 200));
  std::replace(call_.begin(), call_.end(), '\n', ' ');  // note() escapes the other control characters
}

LogLine::~LogLine() {
  if (call_.empty()) return;
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  char time[32];
  std::strftime(time, sizeof time, "%FT%TZ", ::gmtime_r(&now, &parts));
  // A pipe that nobody reads must not stall the server, so lines are dropped while it is full.
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  pollfd output{STDERR_FILENO, POLLOUT, 0};
  if (::poll(&output, 1, 0) == 1 && output.revents == POLLOUT)
    note(fmt::format("{} {} {} {:.3f}s{}{}", time, call_, status, clock_.seconds(), detail.empty() ? "" : " ",
                     detail));
}

}  // namespace lathe::server
