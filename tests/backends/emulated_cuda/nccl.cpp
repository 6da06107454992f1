// NCCL for one rank whose peers hold just what it holds. Only calls in place are taken.
#include <nccl.h>

#include <atomic>
#include <cstring>
#include <memory>
#include <thread>

#include "backends/emulated_cuda/threads.h"

using namespace lathe::emulation;

struct ncclComm {
  size_t size, rank;
  int busy_answers = 2;
  std::shared_ptr<std::atomic<bool>> aborted = std::make_shared<std::atomic<bool>>();
};

namespace {

ncclResult_t start(ncclComm_t comm, cudaStream_t stream, const std::function<void()>& work) {
  if (comm->busy_answers > 0) return ncclInvalidUsage;
  comm->busy_answers = 1;
  enqueue(
      [work, aborted = comm->aborted, answered = peers_answer] {
        while (!answered && !*aborted) std::this_thread::sleep_for(std::chrono::milliseconds(1));
        if (!*aborted) work();
      },
      stream);
  return ncclInProgress;
}

ncclResult_t sum(void* to, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                 cudaStream_t stream) {
  if (type != ncclFloat32 || op != ncclSum) return ncclInvalidArgument;
  return start(comm, stream, [=, size = static_cast<float>(comm->size)] {
    for (size_t i = 0; i < count; ++i) static_cast<float*>(to)[i] *= size;
  });
}

}  // namespace

const char* ncclGetErrorString(ncclResult_t) { return "the emulated NCCL refused"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::memset(id, kNcclIdByte, sizeof *id);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  if (config->blocking != 0 || id.internal[0] != kNcclIdByte) return ncclInvalidArgument;
  *comm = new ncclComm{static_cast<size_t>(size), static_cast<size_t>(rank), peers_answer ? 2 : INT32_MAX};
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  comm->busy_answers -= comm->busy_answers > 0;
  *state = comm->busy_answers > 0 ? ncclInProgress : ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t) { return ncclInProgress; }

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  *comm->aborted = true;
  return ncclCommDestroy(comm);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  auto* all = static_cast<char*>(to);
  if (type != ncclUint8 || from != all + comm->rank * count) return ncclInvalidArgument;
  return start(comm, stream, [=, size = comm->size] {
    for (size_t rank = 0; rank < size; ++rank) std::memmove(all + rank * count, from, count);
  });
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  if (to != static_cast<const float*>(from) + comm->rank * count) return ncclInvalidArgument;
  return sum(to, count, type, op, comm, stream);
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return from == to ? sum(to, count, type, op, comm, stream) : ncclInvalidArgument;
}
