#include "core/os/prefault.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>
#include <thread>

namespace lathe {
namespace {

constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack
// One huge page. The call holds a lock that mmap() needs, so it must be short.
constexpr int64_t kPrefaultBytes = 2 << 20;

void prefault(const std::weak_ptr<void>& weak, int64_t bytes) {
  const int64_t page = ::sysconf(_SC_PAGESIZE);
  for (int64_t done = 0; done < bytes; done += kPrefaultBytes) {
    const std::shared_ptr<void> memory = weak.lock();
    if (!memory) return;
    const auto offset = static_cast<int64_t>(reinterpret_cast<uintptr_t>(memory.get()) % page);
    char* first = static_cast<char*>(memory.get()) - offset + done;
    if (::madvise(first, std::min(kPrefaultBytes, bytes - done), kPopulateWrite) != 0) return;
  }
}

}  // namespace

void prefault_in_background(const std::shared_ptr<void>& memory, int64_t bytes) {
  if (bytes < kPrefaultBytes) return;
  try {
    std::thread(prefault, std::weak_ptr<void>(memory), bytes).detach();
  } catch (const std::system_error&) {
    return;  // no thread is to be had, so the pages fault when they are used
  }
}

}  // namespace lathe
