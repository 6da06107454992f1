// The checked longjmp refuses to change stacks.
#undef _FORTIFY_SOURCE

#include "backends/emulated_cuda/threads.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <csetjmp>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <utility>
#include <vector>

namespace lathe::emulation {
namespace {

constexpr int kMaxThreads = 1024;
constexpr size_t kStackBytes = 64 << 10, kPageBytes = 4096;

struct Fiber {
  jmp_buf resume;
  bool awaited = false;
  std::vector<std::pair<void*, const void*>> copies;
};

struct Warp {
  Lanes operands{};
  void (*exchange)(const Lanes&) = nullptr;
  int arrived = 0;
};

std::array<Fiber, kMaxThreads> fibers;
std::array<Warp, kMaxThreads / kLanes> warps;
int fibers_made = 0, at_barrier = 0, finished = 0;
jmp_buf host;
const std::function<void()>* kernel_body = nullptr;
std::byte* block_memory = nullptr;
std::map<void*, std::pair<void*, size_t>> mappings;

// A stack, so that one warp runs as far ahead of the others as the barriers let it. The order of the threads
// reverses from block to block. A missing barrier then gives wrong numbers.
std::vector<int> ready;
bool backwards = false;

void wake(int first, int count, int except) {
  for (int i = 0; i < count; ++i) {
    const int thread = first + (backwards ? i : count - 1 - i);
    if (thread != except) ready.push_back(thread);
  }
}

[[noreturn]] void run_next() {
  if (ready.empty()) _longjmp(host, 1);
  thread_index.x = ready.back();
  ready.pop_back();
  _longjmp(fibers[thread_index.x].resume, 1);
}

// swapcontext() would make a system call at every switch.
void suspend() {
  if (_setjmp(fibers[thread_index.x].resume) == 0) run_next();
}

void run_fiber() {
  for (;;) {
    suspend();
    (*kernel_body)();
    if (!fibers[thread_index.x].copies.empty()) stop("a thread ended with copies on their way");
    ++finished;
  }
}

void make_fiber(int thread) {
  ucontext_t context;
  getcontext(&context);
  // Uneven sizes keep the stacks' tops out of each other's cache sets.
  context.uc_stack = {std::malloc(kStackBytes), 0, kStackBytes - thread % 61 * 192};
  context.uc_link = nullptr;
  makecontext(&context, run_fiber, 0);
  thread_index.x = thread;
  if (_setjmp(host) == 0) setcontext(&context);
}

void run_block(int threads, bool must_pdl_wait) {
  finished = 0;
  backwards = !backwards;
  wake(0, threads, -1);
  if (_setjmp(host) == 0) run_next();
  if (finished < threads) stop("some threads wait at a barrier that others never reach");
  for (int thread = 0; thread < threads; ++thread) {
    if (!std::exchange(fibers[thread].awaited, false) && must_pdl_wait)
      stop("an overlapped kernel did not wait for the one before it");
  }
}

}  // namespace

void stop(const char* reason) {
  std::fprintf(stderr, "emulated GPU: %s\n", reason);
  std::abort();
}

std::byte* allocate_guarded(size_t bytes, size_t alignment) {
  const size_t used = (bytes + alignment - 1) / alignment * alignment,
               usable = (used / kPageBytes + 1) * kPageBytes;
  void* mapped =
      mmap(nullptr, usable + kPageBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) stop("out of memory");
  std::byte* end = static_cast<std::byte*>(mapped) + usable;
  mprotect(end, kPageBytes, PROT_NONE);
  mappings[end - used] = {mapped, usable + kPageBytes};
  return static_cast<std::byte*>(std::memset(end - used, 0xff, used));
}

void free_guarded(void* memory) {
  const auto [mapped, bytes] = mappings.extract(memory).mapped();
  munmap(mapped, bytes);
}

void run_grid(dim3 grid, dim3 block, size_t shared_bytes, bool must_pdl_wait,
              const std::function<void()>& body) {
  while (fibers_made < static_cast<int>(block.x)) make_fiber(fibers_made++);
  grid_size = grid;
  block_size = block;
  kernel_body = &body;
  block_memory = shared_bytes > 0 ? allocate_guarded(shared_bytes, 16) : nullptr;
  for (size_t i = 0; i < size_t{grid.x} * grid.y * grid.z; ++i) {
    block_index = uint3{static_cast<unsigned>(i % grid.x), static_cast<unsigned>(i / grid.x % grid.y),
                        static_cast<unsigned>(i / grid.x / grid.y)};
    if (block_memory) std::memset(block_memory, 0xff, shared_bytes);
    run_block(static_cast<int>(block.x), must_pdl_wait);
  }
  if (block_memory) free_guarded(block_memory);
}

std::byte* shared_memory() { return block_memory; }

void note_pdl_wait() { fibers[thread_index.x].awaited = true; }

void sync_block() {
  if (++at_barrier == static_cast<int>(block_size.x)) wake(0, std::exchange(at_barrier, 0), -1);
  suspend();
}

void sync_warp(void* mine, void (*exchange)(const Lanes&)) {
  const int thread = static_cast<int>(thread_index.x), lane = thread % kLanes;
  Warp& warp = warps[thread / kLanes];
  if (warp.arrived > 0 && warp.exchange != exchange)
    stop("the lanes of a warp meet at different instructions");
  warp.exchange = exchange;
  warp.operands[lane] = mine;
  if (++warp.arrived < kLanes) return suspend();
  warp.arrived = 0;
  exchange(warp.operands);
  wake(thread - lane, kLanes, thread);
}

void start_copy(void* to, const void* from) {
  if ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % 16 != 0)
    stop("a misaligned cp.async");
  std::memset(to, 0xff, 16);
  fibers[thread_index.x].copies.emplace_back(to, from);
}

void finish_copies() {
  auto& copies = fibers[thread_index.x].copies;
  for (const auto& [to, from] : copies) std::memcpy(to, from, 16);
  copies.clear();
}

}  // namespace lathe::emulation
