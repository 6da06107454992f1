#include "backends/host_backend.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <utility>

#include "core/error.h"
#include "core/os/cgroup.h"

namespace lathe {
namespace {

constexpr int64_t kHugePage = 2 << 20;

[[noreturn]] void fail_allocating(int64_t bytes) {
  fail("out of memory: could not allocate {}. Close other programs or use a smaller model.",
       format_bytes(bytes));
}

}  // namespace

int64_t HostBackend::available_memory() const {
  int64_t bytes = ::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE);
  std::ifstream meminfo("/proc/meminfo");
  for (std::string key; meminfo >> key;) {
    int64_t kibibytes = 0;
    if (key == "MemAvailable:" && meminfo >> kibibytes) bytes = kibibytes << 10;
  }
  for (const Path& folder : cgroup_folders("memory")) {
    for (const char* file : {"memory.max", "memory.limit_in_bytes"}) {
      int64_t limit = 0;
      if (std::ifstream(folder / file) >> limit) bytes = std::min(bytes, limit);
    }
  }
  return bytes;
}

Backend::Memory HostBackend::allocate(int64_t bytes) {
  if (bytes < kHugePage) {
    void* memory = nullptr;
    if (::posix_memalign(&memory, 256, std::max<int64_t>(bytes, 1)) != 0) fail_allocating(bytes);
    return {std::memset(memory, 0, bytes), std::free};
  }
  // Pages that are never touched cost nothing, and huge ones spare the TLB while weights stream by.
  void* memory = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) fail_allocating(bytes);
  ::madvise(memory, bytes, MADV_HUGEPAGE);
  return {memory, [bytes](void* mapped) { ::munmap(mapped, bytes); }};
}

void HostBackend::copy(void* to, const void* from, int64_t bytes) {
  if (bytes > 0) std::memcpy(to, from, bytes);
}

void HostBackend::zero(void* memory, int64_t bytes) {
  if (bytes > 0) std::memset(memory, 0, bytes);
}

std::vector<double> HostBackend::take_times() { return std::exchange(times_, {}); }

}  // namespace lathe
