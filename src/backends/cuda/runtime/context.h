#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <string_view>

#include "backends/backend.h"
#include "quant/blocks.h"

namespace lathe::cuda {

class AttentionPlans;
class CublasLt;

// Throws unless `status` is success. `doing` names the call.
void check(cudaError_t status, std::string_view doing);
// For a size that the kernels were not built for.
void require_at_most(int64_t value, int64_t limit, std::string_view what);

// Not zeroed. It may outlive the backend.
Backend::Memory allocate_on_device(int64_t bytes);

using Stream = std::shared_ptr<CUstream_st>;

struct Device {
  int index = 0;             // among the visible ones. Each thread has to choose it for itself
  int architecture = 0;      // 90 for sm_90
  int sm_count = 0;          // streaming multiprocessors
  int64_t shared_bytes = 0;  // the most that one block can ask for, less room for static arrays
  int64_t memory_bytes = 0;
};

Device describe_device(int device);

// What kernels need besides their operands.
struct Context {
  // NVIDIA's advice for cuBLASLt on Hopper.
  static constexpr int64_t kScratchBytes = 32 << 20;

  Device device;
  bool deterministic = false;
  cudaStream_t stream = nullptr;
  void* scratch = nullptr;  // holds nothing from one op to the next
  CublasLt* cublaslt = nullptr;
  AttentionPlans* attention_plans = nullptr;
  Launch launch;  // of the current op

  // Programmatic dependent launch is used only inside a CUDA graph, where no kernel writes weights or
  // indices, and only after one of our own kernels.
  bool pdl_enabled = false;
  bool after_own_kernel = false;
  // The percentage of an SM's most shared memory that every launch asks for, or 0 to let the driver choose.
  int carveout = 0;
};

// Hands out parts of a workspace. Without a base it only adds up their sizes.
class BumpAllocator {
 public:
  explicit BumpAllocator(void* base = nullptr) : base_(static_cast<std::byte*>(base)) {}

  void* take(int64_t bytes) {
    void* part = base_ ? base_ + used_ : nullptr;
    used_ += round_up(bytes, 256);
    return part;
  }
  Tensor take(int64_t rows, int64_t cols, DType dtype = DType::f32) {
    return Tensor::dense(take(rows * cols * size_of(dtype)), rows, cols, dtype);
  }
  int64_t used() const { return used_; }

 private:
  std::byte* base_;
  int64_t used_ = 0;
};

// Whether every row starts on a multiple of 16 bytes.
inline bool has_aligned_rows(const Tensor& tensor) {
  // An int8 or int4 row is whole blocks, whose codes take a multiple of 16 bytes. Other blocks are read by
  // bytes.
  const int64_t row_bytes = has_blocks(tensor.dtype) ? 0 : tensor.stride * size_of(tensor.dtype);
  return (reinterpret_cast<uintptr_t>(tensor.data) | row_bytes) % 16 == 0;
}

}  // namespace lathe::cuda
