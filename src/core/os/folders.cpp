#include "core/os/folders.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <thread>

#include "core/progress.h"

namespace lathe {
namespace {

int open_folder(const Path& folder) { return ::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC); }

// Such as model.safetensors.1234-0.partial
bool is_unfinished(const Path& file) {
  const std::string owner = file.stem().extension().string();
  return file.extension() == kUnfinishedEnding && owner.find('-') != std::string::npos &&
         owner.find_first_not_of(".-0123456789") == std::string::npos;
}

}  // namespace

void remove_unfinished_files(const Path& folder) {
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    if (is_unfinished(entry.path())) std::filesystem::remove(entry.path(), ignored);
  }
}

void remove_files(const Path& folder, const std::vector<Path>& names) {
  std::error_code ignored;
  for (const Path& name : names) {
    if (std::filesystem::remove(folder / name, ignored) && name.has_parent_path())
      std::filesystem::remove(folder / name.parent_path(), ignored);
  }
}

bool is_within(const Path& path, const Path& folder) {
  std::error_code absent;
  for (Path part = std::filesystem::canonical(path, absent); part.has_relative_path();
       part = part.parent_path()) {
    if (is_same_folder(part, folder)) return true;
  }
  return false;
}

bool is_same_folder(const Path& a, const Path& b) {
  std::error_code ignored;
  return std::filesystem::equivalent(a, b, ignored);
}

void sync_folder(const Path& folder) {
  const int descriptor = open_folder(folder);
  if (descriptor < 0) return;
  ::fsync(descriptor);
  ::close(descriptor);
}

FolderLock::FolderLock(const Path& folder, double seconds) : descriptor_(open_folder(folder)) {
  for (const Stopwatch clock;
       held_ && ::flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;) {
    held_ = clock.seconds() < seconds;
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
}

FolderLock::~FolderLock() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

}  // namespace lathe
