#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "backends/cuda/runtime/context.h"

namespace lathe::cuda {

// Giving up on the other ranks frees the kernels that wait for them, and leaves rubbish in memory. So whoever
// has waited for the GPU asks here whether to believe what it finds.
struct LostRanks {
  std::atomic<bool> happened = false;
  std::string message;  // written once, before `happened`

  void throw_if_so() const;
};

// The GPU of one rank.
struct Member {
  int device = 0;
  cudaUUID_t uuid{};
  Stream stream;  // the backend's
  std::shared_ptr<LostRanks> lost;
};

// Collectives through NCCL. Throws InputError if it is missing, or if two ranks have one GPU.
std::unique_ptr<Communicator> connect_gpus(Ranks& ranks, Member self);

}  // namespace lathe::cuda
