#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>

#include "backends/cuda/runtime/context.h"

namespace lathe::cuda {

// Aborting the communicator releases the kernels that wait for other ranks, and leaves garbage in memory. So
// this must be checked after every wait for the GPU.
struct AbortStatus {
  std::atomic<bool> happened = false;
  std::string message;  // written once, before `happened`
  std::once_flag described;

  void throw_if_aborted() const;
};

// The GPU of one rank.
struct RankGpu {
  int device = 0;
  cudaUUID_t uuid{};
  Stream stream;  // the backend's
  std::shared_ptr<AbortStatus> abort_status;
};

// Collectives through NCCL. Throws InputError if it is missing, or if two ranks have one GPU.
std::unique_ptr<Communicator> connect_gpus(Ranks& ranks, RankGpu self);

}  // namespace lathe::cuda
