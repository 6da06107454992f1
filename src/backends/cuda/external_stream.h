#pragma once

#include <functional>
#include <span>

#include "backends/backend.h"

// Runs single ops inside another framework, such as PyTorch, on its GPU, stream and memory.
namespace lathe::cuda {

struct ExternalStream {
  int device = 0;
  void* stream = nullptr;
  // Memory aligned to 256 bytes, which the framework reuses only for later work on the stream.
  std::function<void*(int64_t bytes)> allocate;
};

// Whether this build has kernels for that GPU. Both functions make it the calling thread's device.
bool has_kernels_for(int device);
void launch_on_external_stream(const ExternalStream& where, const Op& op, std::span<const Tensor> operands,
                               const Limits& limits);

}  // namespace lathe::cuda
