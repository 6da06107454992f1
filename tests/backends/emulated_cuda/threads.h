#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <set>
#include <vector>

// Runs CUDA kernels on the CPU, one block at a time, with a fiber for each thread. It shows that their logic
// is right, and says nothing about their speed or about races between blocks.
namespace lathe::emulation {

constexpr int kLanes = 32;

// What the running thread sees.
inline uint3 thread_index, block_index;
inline dim3 block_size, grid_size;

[[noreturn]] void stop(const char* reason);

// `bytes` of all-ones, which is NaN in every type, right before a page that faults.
std::byte* allocate_guarded(size_t bytes, size_t alignment);
void free_guarded(void* memory);

// Checks the launch as the runtime would, and puts it on the stream.
cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, std::function<void()> body);
// Work runs only when the host waits for it, so a missing wait shows.
void enqueue(std::function<void()> work, cudaStream_t stream = nullptr);

// With `must_pdl_wait`, every thread has to call note_pdl_wait().
void run_grid(dim3 grid, dim3 block, size_t shared_bytes, bool must_pdl_wait,
              const std::function<void()>& body);

std::byte* shared_memory();
void note_pdl_wait();
void sync_block();
// Once all lanes have arrived, calls `exchange` on their operands.
using Lanes = std::array<void*, kLanes>;
void sync_warp(void* mine, void (*exchange)(const Lanes&));

// 16 bytes, which arrive only when the thread waits for them.
void start_copy(void* to, const void* from);
void finish_copies();

// Calls into the runtime so far.
struct Counters {
  int64_t allocations = 0, waits = 0, kernels = 0, overlapped_kernels = 0, replays = 0, plans = 0,
          heuristics = 0;
  int64_t unaligned_matmuls = 0;  // that miss cuBLASLt's fast kernels, and have no side shorter than 8
  std::set<unsigned> carveouts;   // of the launches, with 0 for one that names none
};
inline Counters counters;
inline bool cudnn_declines = false;

// The machine, which tests may change.
struct Gpus {
  int count = 1, current = 0;
  int architecture = 90;
  std::vector<int> architecture_list = {800, 890, 900};  // of the build, rising
  int driver_version = CUDART_VERSION;
  size_t cudnn_version = 91900;
  cudaError_t status = cudaSuccess;  // of counting them
  size_t memory_bytes = size_t{8} << 30;
};
inline Gpus gpus;

// Whether the other ranks take part in what NCCL starts from now on.
inline bool peers_answer = true;
constexpr char kNcclIdByte = 42;

}  // namespace lathe::emulation
