#include "core/os/mappings.h"

#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <map>
#include <mutex>

#include "core/progress.h"

namespace lathe {
namespace {

struct Mapping {
  size_t size = 0;
  Path path;
  uint64_t inode = 0;

  std::string message() const {
    return fmt::format(
        "{}: was cut short, or became unreadable, while it was in use. Restore the file, and "
        "run the same command again.",
        path.string());
  }
};

struct Mappings {
  std::mutex mutex;
  std::map<const char*, Mapping, std::greater<>> by_start;
  bool gives_zeros = false;
  std::optional<std::string> cut;
  Stopwatch clock;
  double next_look = 0;
};

// Never destroyed, as files may be unmapped while the process exits.
Mappings& mappings() {
  static auto* all = new Mappings;
  return *all;
}

// The signal comes from this thread's own read of a file, so it holds neither this lock nor malloc's.
void on_bus_error(int signal, siginfo_t* info, void*) {
  Mappings& all = mappings();
  const std::lock_guard lock(all.mutex);
  char* address = static_cast<char*>(info->si_addr);
  const auto found = all.by_start.lower_bound(address);
  if (info->si_code <= 0 || found == all.by_start.end() || address >= found->first + found->second.size) {
    std::signal(signal, SIG_DFL);
    std::raise(signal);
    return;
  }
  all.cut = found->second.message();
  char* page = address - (address - found->first) % ::sysconf(_SC_PAGESIZE);
  if (all.gives_zeros && ::mmap(page, found->first + found->second.size - page, PROT_READ,
                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED)
    return;
  const std::string line = fmt::format("lathe: {}\n", *all.cut);
  [[maybe_unused]] const ssize_t written = ::write(STDERR_FILENO, line.data(), line.size());
  ::_exit(1);
}

}  // namespace

void track_mapping(std::string_view bytes, const Path& path, uint64_t inode) {
  const std::lock_guard lock(mappings().mutex);
  mappings().by_start[bytes.data()] = {bytes.size(), path, inode};
}

void forget_mapping(std::string_view bytes) {
  const std::lock_guard lock(mappings().mutex);
  mappings().by_start.erase(bytes.data());
}

void report_file_signals() {
  std::signal(SIGXFSZ, SIG_IGN);
  struct sigaction action {};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO;
  ::sigaction(SIGBUS, &action, nullptr);
}

std::optional<std::string> cut_file_message() {
  Mappings& all = mappings();
  const std::lock_guard lock(all.mutex);
  all.gives_zeros = true;
  // The rest of a file's last page reads as zeros without a signal, so sizes are compared too. With many
  // files on a network that is slow, so it gets a thousandth of the time.
  if (const double start = all.clock.seconds(); !all.cut && start >= all.next_look) {
    for (const auto& [first, file] : all.by_start) {
      struct stat status {};
      if (::stat(file.path.c_str(), &status) == 0 && status.st_ino == file.inode &&
          static_cast<size_t>(status.st_size) < file.size)
        all.cut = file.message();
    }
    all.next_look = start + 1000 * (all.clock.seconds() - start);
  }
  return all.cut;
}

}  // namespace lathe
