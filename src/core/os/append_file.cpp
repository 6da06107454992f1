#include "core/os/append_file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <utility>

#include "core/progress.h"

namespace lathe {

AppendFile::~AppendFile() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

void AppendFile::add(std::string_view record) {
  constexpr size_t kMostWaiting = 64 << 20;
  if (waiting_.size() >= kMostWaiting) flush();
  if (waiting_.size() < kMostWaiting) waiting_ += record;
}

void AppendFile::flush() {
  const int flags = O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | (keeps_contents_ ? 0 : O_TRUNC);
  if (descriptor_ < 0) descriptor_ = ::open(path_.c_str(), flags, 0666);
  while (descriptor_ >= 0 && !waiting_.empty()) {
    const ssize_t count = ::write(descriptor_, waiting_.data(), waiting_.size());
    if (count <= 0) break;
    waiting_.erase(0, count);
  }
  if ((descriptor_ < 0 || !waiting_.empty()) && !std::exchange(has_warned_, true)) {
    warn(fmt::format("{}: cannot write: {}. The run goes on, and this log catches up when it can.",
                     path_.string(), std::strerror(errno)));
  }
}

}  // namespace lathe
