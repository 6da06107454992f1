// Takes the place of communicator.cpp in a build without NCCL's header.
#include "backends/cuda/runtime/communicator.h"
#include "core/error.h"

namespace lathe::cuda {

std::unique_ptr<Communicator> connect_gpus(Ranks&, RankGpu) {
  fail_input("this build cannot train on several GPUs. Install NCCL with its header and build again.");
}

}  // namespace lathe::cuda
