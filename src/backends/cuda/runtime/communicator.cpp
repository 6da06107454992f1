#include "backends/cuda/runtime/communicator.h"

#include <nccl.h>

#include <array>
#include <condition_variable>
#include <cstring>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "backends/cuda/runtime/transfers.h"
#include "core/error.h"
#include "core/progress.h"

namespace lathe::cuda {
namespace {

// The host may run this many collectives ahead of the GPU.
constexpr int64_t kSlots = 256;
constexpr std::chrono::milliseconds kWatchdogPeriod{50};

// Returns rank 0's NCCL id, after checking that every rank has its own GPU.
ncclUniqueId exchange_unique_id(Ranks& ranks, const cudaUUID_t& gpu) {
  ncclUniqueId id{};
  if (const ncclResult_t status = ranks.rank() == 0 ? ncclGetUniqueId(&id) : ncclSuccess;
      status != ncclSuccess)
    fail("NCCL could not start: {}. NCCL_DEBUG=WARN shows why.", ncclGetErrorString(status));
  const std::vector<std::string> all =
      ranks.all_gather(std::string(gpu.bytes, sizeof gpu) + std::string(id.internal, sizeof id));
  std::map<std::string, int> owners;
  for (int rank = 0; rank < ranks.size(); ++rank) {
    if (all[rank].size() != sizeof gpu + sizeof id) fail("rank {} is not on a GPU", ranks.global_rank(rank));
    const int owner = owners.try_emplace(all[rank].substr(0, sizeof gpu), rank).first->second;
    if (owner == rank) continue;
    fail_input(
        "ranks {} and {} have the same GPU. Start at most one rank for each GPU, and check "
        "CUDA_VISIBLE_DEVICES.",
        ranks.global_rank(owner), ranks.global_rank(rank));
  }
  std::memcpy(&id, &all[0][sizeof gpu], sizeof id);
  return id;
}

// Its blocks are scheduled before those of a matmul, so that the other ranks are not kept waiting.
Stream make_high_priority_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, -1), "creating a stream");
  return {stream, cudaStreamDestroy};
}

ncclDataType_t nccl_type(DType type) {
  return type == DType::bf16 ? ncclBfloat16 : type == DType::f16 ? ncclFloat16 : ncclFloat32;
}

// NCCL has no timeout. So the communicator is non-blocking, and a watchdog thread times its kernels.
class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(Ranks& ranks, RankGpu self)
      : self_(std::move(self)),
        rank_(ranks.rank()),
        global_rank_(ranks.global_rank(rank_)),
        timeout_(ranks.timeout()) {
    const ncclUniqueId id = exchange_unique_id(ranks, self_.uuid);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    finish_call(ncclCommInitRankConfig(&nccl_, ranks.size(), id, rank_, &config));
    self_.abort_status->throw_if_aborted();
    watchdog_ = std::thread([this] { run_watchdog(); });
  }
  NcclCommunicator(const NcclCommunicator&) = delete;
  NcclCommunicator& operator=(const NcclCommunicator&) = delete;

  ~NcclCommunicator() override {
    const bool failing = std::uncaught_exceptions() > 0;
    if (!failing) cudaStreamSynchronize(stream_.get());
    std::unique_lock lock(mutex_);
    closing_ = true;
    lock.unlock();
    closed_.notify_one();
    watchdog_.join();
    if (nccl_ && !failing) finish_call(ncclCommFinalize(nccl_));
    if (nccl_) (failing ? ncclCommAbort : ncclCommDestroy)(nccl_);
  }

  Ticket all_gather(void* all, int64_t bytes) override {
    return start([&] {
      return ncclAllGather(static_cast<std::byte*>(all) + rank_ * bytes, all, bytes, ncclUint8, nccl_,
                           stream_.get());
    });
  }

  Ticket reduce_scatter(void* all, int64_t count, DType type) override {
    void* own = static_cast<std::byte*>(all) + rank_ * count * size_of(type);
    return start(
        [&] { return ncclReduceScatter(all, own, count, nccl_type(type), ncclSum, nccl_, stream_.get()); });
  }

  Ticket all_reduce(void* values, int64_t count, DType type) override {
    return start(
        [&] { return ncclAllReduce(values, values, count, nccl_type(type), ncclSum, nccl_, stream_.get()); });
  }

  Ticket send_receive(Transfer out, Transfer in) override {
    return start([&] {
      ncclResult_t status = ncclGroupStart();
      if (status != ncclSuccess) return status;
      if (out.bytes > 0) status = ncclSend(out.data, out.bytes, ncclUint8, out.peer, nccl_, stream_.get());
      const auto is_accepted = [&] { return status == ncclSuccess || status == ncclInProgress; };
      if (in.bytes > 0 && is_accepted())
        status = ncclRecv(in.data, in.bytes, ncclUint8, in.peer, nccl_, stream_.get());
      const ncclResult_t launched = ncclGroupEnd();
      return is_accepted() ? launched : status;
    });
  }

  void wait(Ticket ticket) override {
    self_.abort_status->throw_if_aborted();
    // A slot is used again only once its collective has ended.
    if (ticket > started_ - kSlots) order(self_.stream, slot_of(ticket).ended);
  }

 private:
  struct Slot {
    Event ready = make_event(cudaEventDisableTiming), ended = make_event(cudaEventDisableTiming);
  };

  const Slot& slot_of(Ticket ticket) const { return slots_[ticket % kSlots]; }

  static void mark(const Stream& stream, const Event& event) {
    check(cudaEventRecord(event.get(), stream.get()), "ordering a collective");
  }
  static void order(const Stream& stream, const Event& after) {
    check(cudaStreamWaitEvent(stream.get(), after.get(), 0), "ordering a collective");
  }

  template <class Collective>
  Ticket start(Collective collective) {
    const Slot& slot = slot_of(started_ + 1);
    check(cudaEventSynchronize(slot.ended.get()), "waiting for a collective");
    // These may block behind a stalled collective, and the watchdog needs the lock to abort that.
    mark(self_.stream, slot.ready);
    order(stream_, slot.ready);
    const std::lock_guard lock(mutex_);
    self_.abort_status->throw_if_aborted();
    ended_ = std::max(ended_, started_ + 1 - kSlots);

    finish_call(collective());
    self_.abort_status->throw_if_aborted();
    mark(stream_, slot.ended);
    return ++started_;
  }

  ncclResult_t state() const {
    ncclResult_t state = ncclSuccess;
    const ncclResult_t asking = ncclCommGetAsyncError(nccl_, &state);
    return asking == ncclSuccess ? state : asking;
  }

  // Waits for the host's part of a call.
  void finish_call(ncclResult_t status) {
    for (const Stopwatch clock; status == ncclInProgress && clock.seconds() < timeout_; status = state())
      std::this_thread::yield();
    if (status != ncclSuccess) abort_communicator(status);
  }

  void abort_communicator(ncclResult_t status) {
    // A rank has a communicator for each of its groups, and the first one to fail gives the message.
    std::call_once(self_.abort_status->described, [&] { describe_failure(status); });
    if (nccl_) ncclCommAbort(std::exchange(nccl_, nullptr));
  }

  void describe_failure(ncclResult_t status) const {
    self_.abort_status->message =
        status == ncclInProgress
            ? fmt::format(
                  "the GPU of rank {} waited {} s for the others, so a rank has died or stalled. If it is "
                  "only slow, raise --rank-timeout.",
                  global_rank_, timeout_)
            : fmt::format("NCCL failed on rank {}: {}. NCCL_DEBUG=WARN shows why.", global_rank_,
                          ncclGetErrorString(status));
    self_.abort_status->happened = true;
  }

  // The timeout counts only while one collective has its input ready and has not finished.
  void run_watchdog() {
    cudaSetDevice(self_.device);
    const auto happened = [](const Event& event) { return cudaEventQuery(event.get()) == cudaSuccess; };
    std::unique_lock lock(mutex_);
    Stopwatch clock;
    for (Ticket seen = 0; !closed_.wait_for(lock, kWatchdogPeriod, [&] { return closing_ || !nccl_; });
         seen = ended_) {
      while (ended_ < started_ && happened(slot_of(ended_ + 1).ended)) ++ended_;
      if (ended_ != seen || ended_ == started_ || !happened(slot_of(ended_ + 1).ready)) clock = {};
      // Another group's failure ends this one too, or the GPU could go on waiting here.
      const bool gives_up = clock.seconds() > timeout_ || self_.abort_status->happened;
      const ncclResult_t status = gives_up ? ncclInProgress : state();
      if (status != ncclSuccess) abort_communicator(status);
    }
  }

  const RankGpu self_;
  const int rank_, global_rank_;
  const double timeout_;
  const Stream stream_ = make_high_priority_stream();
  const std::array<Slot, kSlots> slots_;

  std::mutex mutex_;  // for what follows, and for every call of NCCL
  ncclComm_t nccl_ = nullptr;
  Ticket started_ = 0, ended_ = 0;
  bool closing_ = false;
  std::condition_variable closed_;
  std::thread watchdog_;
};

}  // namespace

std::unique_ptr<Communicator> connect_gpus(Ranks& ranks, RankGpu self) {
  return std::make_unique<NcclCommunicator>(ranks, std::move(self));
}

}  // namespace lathe::cuda
