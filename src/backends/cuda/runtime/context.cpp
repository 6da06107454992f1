#include "backends/cuda/runtime/context.h"

#include "backends/cuda/runtime/communicator.h"
#include "core/error.h"
#include "core/progress.h"

namespace lathe::cuda {

void check(cudaError_t status, std::string_view doing) {
  if (status != cudaSuccess) fail("CUDA failed while {}: {}", doing, cudaGetErrorString(status));
}

void require_at_most(int64_t value, int64_t limit, std::string_view what) {
  if (value > limit)
    fail_input("the CUDA backend takes at most {} {}, not {}. Use --device cpu.", limit, what, value);
}

void AbortStatus::throw_if_aborted() const {
  if (happened) fail("{}", message);
}

Backend::Memory allocate_on_device(int64_t bytes) {
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, std::max<int64_t>(bytes, 1));
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();  // or a library would later take this error for its own
    fail("out of GPU memory: could not allocate {}. Stop other programs on the GPU or lower --max-tokens.",
         format_bytes(bytes));
  }
  check(status, "allocating memory");
  return {memory, cudaFree};
}

}  // namespace lathe::cuda
