// NCCL for one rank whose peers hold just what it holds. Only calls in place are taken. A peer sends back
// what it is sent in the same group of calls, and otherwise zeros.
#include <nccl.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <optional>
#include <span>
#include <thread>

#include "backends/emulated_cuda/threads.h"
#include "core/dtype.h"

using namespace lathe::emulation;
using lathe::DType;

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

DType dtype_of(ncclDataType_t type) {
  return type == ncclBfloat16 ? DType::bf16 : type == ncclFloat16 ? DType::f16 : DType::f32;
}

ncclResult_t sum(void* to, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                 cudaStream_t stream) {
  if (op != ncclSum) return ncclInvalidArgument;
  return start(comm, stream, [=, size = static_cast<float>(comm->size)] {
    for (size_t i = 0; i < count; ++i) {
      void* element = static_cast<char*>(to) + i * size_of(dtype_of(type));
      float value = 0;
      convert(&value, DType::f32, element, dtype_of(type), 1);
      value *= size;
      convert(element, dtype_of(type), &value, DType::f32, 1);
    }
  });
}

// The calls between ncclGroupStart and ncclGroupEnd.
struct CallGroup {
  std::span<const char> sent;
  std::span<char> received;
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
};
thread_local std::optional<CallGroup> open_group;

bool joins_group(ncclDataType_t type, size_t peer, ncclComm_t comm, cudaStream_t stream) {
  if (!open_group || type != ncclUint8 || peer >= comm->size || peer == comm->rank) return false;
  open_group->comm = comm;
  open_group->stream = stream;
  return true;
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
  if (to != static_cast<const char*>(from) + comm->rank * count * size_of(dtype_of(type)))
    return ncclInvalidArgument;
  return sum(to, count, type, op, comm, stream);
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return from == to ? sum(to, count, type, op, comm, stream) : ncclInvalidArgument;
}

ncclResult_t ncclGroupStart() {
  open_group.emplace();
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  if (!joins_group(type, peer, comm, stream)) return ncclInvalidArgument;
  open_group->sent = {static_cast<const char*>(from), count};
  return ncclSuccess;
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  if (!joins_group(type, peer, comm, stream)) return ncclInvalidArgument;
  open_group->received = {static_cast<char*>(to), count};
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (!open_group) return ncclInvalidUsage;
  const CallGroup calls = *open_group;
  open_group.reset();
  if (!calls.comm) return ncclSuccess;
  return start(calls.comm, calls.stream, [calls] {
    std::fill(calls.received.begin(), calls.received.end(), 0);
    std::copy_n(calls.sent.begin(), std::min(calls.sent.size(), calls.received.size()),
                calls.received.begin());
  });
}
