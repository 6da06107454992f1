#include <fmt/ranges.h>
#include <mpi.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <thread>

#include "core/error.h"
#include "core/os/launcher.h"
#include "core/progress.h"
#include "dist/mpi_wait_chain.h"
#include "dist/transport.h"

// Collectives are built from point-to-point messages, not taken from MPI. A rank then knows whom it is
// waiting for, sleeps while it waits, and adds in a fixed order.
namespace lathe {
namespace {

constexpr int kDataTag = 0, kFailureTag = 1;
constexpr size_t kLargestMessage = 1 << 30;  // MPI counts in int
constexpr size_t kSmallMessage = 2048;
// How long a failing rank listens for others that fail alike, so that the message is shown once.
constexpr double kFailureSeconds = 2;
// A shorter wait is no reason to think that a rank is lost.
constexpr double kLongWaitSeconds = 0.01;

void check(int status, const char* call) {
  if (status == MPI_SUCCESS) return;
  char text[MPI_MAX_ERROR_STRING];
  int length = 0;
  MPI_Error_string(status, text, &length);
  fail("{} failed: {}", call, std::string_view(text, length));
}

// MPI moves data only while it is polled, and a rank that spins takes the CPU from one that computes.
// Small messages arrive in one poll, so a long wait for them, as of an idle server, polls less and less
// often. That makes a wait under 1% longer.
void pause_after(double seconds, bool is_small = false) {
  if (seconds < 1e-3) return std::this_thread::yield();
  const double pause = is_small ? std::clamp(seconds / 128, 50e-6, 2e-3) : seconds < 1 ? 50e-6 : 1e-3;
  std::this_thread::sleep_for(std::chrono::duration<double>(pause));
}

class MpiTransport final : public Transport {
 public:
  MpiTransport() {
    int provided = 0;
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided), "MPI_Init_thread");
    if (provided < MPI_THREAD_SERIALIZED)
      fail("this MPI cannot be used from threads. Use Open MPI or MPICH.");
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &size_);
    if (size_ != launched_ranks()) {
      fail_input("{} ranks were started, but MPI sees {}. Use the mpirun of Lathe's MPI, or srun --mpi=pmix.",
                 launched_ranks(), size_);
    }
  }
  MpiTransport(const MpiTransport&) = delete;
  MpiTransport& operator=(const MpiTransport&) = delete;

  // Finalizing waits for all ranks, which after a failure may never come.
  ~MpiTransport() override {
    if (!interrupted_) MPI_Finalize();
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  void interrupt() override { interrupted_ = true; }

  void exchange(std::span<const PeerMessage> messages, double timeout) override {
    std::vector<MPI_Request> requests;
    std::vector<int> peers;
    for (int distance = 1; distance < size_; ++distance) {
      const int peer = (rank_ + distance) % size_;
      const auto post = [&](auto bytes, auto call) {
        for (size_t at = 0; at < bytes.size(); at += kLargestMessage) {
          peers.push_back(peer);
          check(call(&bytes[at], static_cast<int>(std::min(kLargestMessage, bytes.size() - at)), MPI_BYTE,
                     peer, kDataTag, MPI_COMM_WORLD, &requests.emplace_back()),
                "starting a message");
        }
      };
      post(messages[peer].in, MPI_Irecv);
      post(messages[peer].out, MPI_Isend);
    }
    try {
      await(requests, peers, timeout, std::ranges::all_of(messages, [](const PeerMessage& message) {
              return std::max(message.in.size(), message.out.size()) <= kSmallMessage;
            }));
    } catch (const Error&) {
      for (MPI_Request& request : requests) {
        if (request != MPI_REQUEST_NULL) MPI_Cancel(&request);
      }
      throw;
    }
  }

  bool announce_failure(const std::string& message, bool bad_input) override {
    notice_ = (relaying_ ? kRelayed : bad_input ? kBadInput : kOther) + message;
    for (int peer = 0; peer < size_; ++peer) {
      MPI_Request request;
      if (peer != rank_ && MPI_Isend(notice_.data(), static_cast<int>(notice_.size()), MPI_BYTE, peer,
                                     kFailureTag, MPI_COMM_WORLD, &request) == MPI_SUCCESS)
        MPI_Request_free(&request);
    }
    for (const Stopwatch clock; std::ssize(notices_) < size_ - 1 && clock.seconds() < kFailureSeconds;) {
      poll_failures();
      wait_chain_.answer(awaited_);
      pause_after(clock.seconds());
    }
    const bool repeats = relaying_ || std::any_of(notices_.begin(), notices_.lower_bound(rank_),
                                                  [&](const auto& other) { return other.second == notice_; });
    // The launcher ends every rank when the first one exits, so the one that prints the error has to exit
    // first.
    if (repeats) std::this_thread::sleep_for(std::chrono::duration<double>(kFailureSeconds + 1));
    return !repeats;
  }

 private:
  // The first letter of a notice.
  static constexpr char kBadInput = 'i', kOther = 'e', kRelayed = 'r';

  void await(std::vector<MPI_Request>& requests, const std::vector<int>& peers, double timeout,
             bool is_small) {
    for (const Stopwatch clock;; pause_after(clock.seconds(), is_small)) {
      int done = 0;
      check(MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE),
            "a message");
      if (done) return;
      if (interrupted_) fail("the ranks have been disconnected");
      if (poll_failures()) throw_first_failure();
      if (clock.seconds() < kLongWaitSeconds) continue;
      awaited_ = unanswered(requests, peers);
      wait_chain_.answer(awaited_);
      if (clock.seconds() > timeout && !awaited_.empty()) {
        const std::vector<int> silent = wait_chain_.find_silent(awaited_);
        // If this rank is the one that was stopped, the others have said so by now.
        if (poll_failures()) throw_first_failure();
        fail("rank {} gave no answer for {:g} s. If it is only slow, raise --rank-timeout.",
             fmt::join(silent, ", "), timeout);
      }
    }
  }

  // True once another rank has reported a failure of its own.
  bool poll_failures() {
    for (int waiting = 1;;) {
      MPI_Status status;
      if (MPI_Iprobe(MPI_ANY_SOURCE, kFailureTag, MPI_COMM_WORLD, &waiting, &status) != MPI_SUCCESS ||
          !waiting)
        return first_failed_ >= 0;
      int length = 0;
      MPI_Get_count(&status, MPI_BYTE, &length);
      std::string& notice = notices_[status.MPI_SOURCE] = std::string(length, kOther);
      MPI_Recv(notice.data(), length, MPI_BYTE, status.MPI_SOURCE, kFailureTag, MPI_COMM_WORLD,
               MPI_STATUS_IGNORE);
      if (first_failed_ < 0 && notice[0] != kRelayed) first_failed_ = status.MPI_SOURCE;
    }
  }

  [[noreturn]] void throw_first_failure() {
    relaying_ = true;
    const std::string& notice = notices_[first_failed_];
    if (notice[0] == kBadInput) fail_input("rank {}: {}", first_failed_, notice.substr(1));
    fail("rank {}: {}", first_failed_, notice.substr(1));
  }

  static std::vector<int> unanswered(std::vector<MPI_Request>& requests, const std::vector<int>& peers) {
    std::vector<int> silent;
    for (size_t i = 0; i < requests.size(); ++i) {
      int done = 0;
      check(MPI_Test(&requests[i], &done, MPI_STATUS_IGNORE), "a message");
      if (!done && (silent.empty() || silent.back() != peers[i])) silent.push_back(peers[i]);
    }
    std::sort(silent.begin(), silent.end());
    return silent;
  }

  int rank_ = 0, size_ = 1;
  std::atomic<bool> interrupted_ = false;
  std::map<int, std::string> notices_;
  int first_failed_ = -1;
  bool relaying_ = false;  // this rank ends because another one failed
  std::string notice_;
  WaitChain wait_chain_;
  std::vector<int> awaited_;  // in the last long wait
};

}  // namespace

std::unique_ptr<Transport> open_mpi() { return std::make_unique<MpiTransport>(); }

}  // namespace lathe
