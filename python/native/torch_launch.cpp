#include "torch_launch.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include "backends/cpu/backend.h"
#include "backends/cuda/external_stream.h"
#include "torch_abi.h"

namespace lathe::python::torch {
namespace {

// The CPU backend on PyTorch's OpenMP threads, or on our own where it has none.
struct BorrowedCpu {
  explicit BorrowedCpu(int threads) {
    const auto team = reinterpret_cast<ThreadPool::Team>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
    pool = team ? std::make_unique<ThreadPool>(threads, team) : std::make_unique<ThreadPool>(threads);
    backend = cpu::open(*pool, cpu::chosen_instruction_set());
    workspace = backend->allocate(kKeptBytes);
  }

  // Touching fresh pages would cost a small layer as much as a matmul does, so its workspace is kept.
  static constexpr int64_t kKeptBytes = 32 << 20;

  std::unique_ptr<ThreadPool> pool;
  std::unique_ptr<Backend> backend;
  Backend::Memory workspace;
};

// Python threads may call at once, so each has its own.
BorrowedCpu& cpu_with(int threads) {
  thread_local std::unique_ptr<BorrowedCpu> cpu;
  if (!cpu || cpu->pool->size() != threads) cpu = std::make_unique<BorrowedCpu>(threads);
  return *cpu;
}

// A large tensor is a new mapping each time, and touching its small pages can take as long as filling them.
void advise_huge_pages(void* memory, int64_t bytes) {
  constexpr int64_t kHugePage = 2 << 20;
  const int64_t skipped = -reinterpret_cast<uintptr_t>(memory) % kHugePage;
  if (bytes >= 2 * kHugePage)
    madvise(static_cast<char*>(memory) + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
}

void launch_on_cpu(const Op& op, std::span<const Tensor> operands, const Limits& limits) {
  const BorrowedCpu& cpu = cpu_with(thread_count());
  const int64_t bytes = cpu.backend->workspace_bytes(op, operands, limits);
  const Backend::Memory workspace =
      bytes > BorrowedCpu::kKeptBytes ? cpu.backend->allocate(bytes) : cpu.workspace;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (op.operands()[i].access == Access::write) advise_huge_pages(operands[i].data, 4 * operands[i].size());
  }
  cpu.backend->launch(op, operands, {workspace.get(), limits});
}

}  // namespace

void launch(int device, const Op& op, std::span<const Tensor> operands, const Limits& limits) {
  if (device == kCpu) return launch_on_cpu(op, operands, limits);
  const std::shared_ptr<void> guard = use_gpu(device);
  TensorHandle workspace;
  const auto borrow = [&](int64_t bytes) {
    workspace = TensorHandle::empty({ceil_div(bytes, 4)}, DType::f32, device);
    return workspace.data();
  };
  cuda::launch_on_external_stream({device, current_stream(device), borrow}, op, operands, limits);
}

}  // namespace lathe::python::torch
