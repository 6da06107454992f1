#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "dist/transport.h"

namespace lathe {

// A handle to asynchronous work, like PyTorch's Work.
using Ticket = int64_t;

// Whether a group's work goes on beside computation. If it is always waited for at once, start() had better
// do it on the calling thread, which saves waking two threads.
enum class Overlap : uint8_t { yes, no };

// A process group: all ranks of one launch, or some of them. Every rank makes the same calls in the same
// order. A rank that runs alone needs no launcher, and its calls cost nothing.
class Ranks {
 public:
  // Without a transport, it runs alone.
  explicit Ranks(std::unique_ptr<Transport> transport = nullptr);
  // Some ranks of `parent`, this one among them, numbered in the order given. All groups of a launch share
  // one communication thread and one timeout, and fail together.
  Ranks(const Ranks& parent, const std::vector<int>& members, Overlap overlap = Overlap::yes);
  Ranks(const Ranks&) = delete;
  Ranks& operator=(const Ranks&) = delete;
  ~Ranks();

  // Those that the launcher started, or this process alone.
  static std::shared_ptr<Ranks> join();

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(members_.size()); }
  // The number that the launcher gave to `rank` of this group, which is the one that messages use.
  int global_rank(int rank) const { return members_[rank]; }

  // How long a rank waits for another before it names that rank and gives up.
  double timeout() const;
  void set_timeout(double seconds);

  // Everyone's bytes, by rank. They may differ in length.
  std::vector<std::string> all_gather(std::string_view mine);
  // Everyone's numbers, by rank. All ranks must give the same count.
  std::vector<std::vector<double>> all_gather(const std::vector<double>& mine);
  double sum(double mine);
  double max(double mine);
  double min(double mine) { return -max(-mine); }
  bool any(bool mine) { return max(mine) > 0; }
  void barrier() { max(0); }
  // All-to-all: one message for each rank, this one included.
  void exchange(std::span<const PeerMessage> messages);

  // Runs `work`, which may call exchange(), on the communication thread, after all work started earlier.
  Ticket start(std::function<void()> work);
  // Throws what any work up to that one threw.
  void wait(Ticket ticket);
  // Drops the work that has been started, for when its memory is about to be freed. Later calls throw.
  void abandon() noexcept;

  // See Transport::announce_failure(). Only the first call counts, and it is best made while the memory of
  // started work is still there.
  bool announce_failure(const std::string& message, bool bad_input);

 private:
  struct Launch;

  std::shared_ptr<Launch> launch_;
  std::vector<int> members_;  // global ranks
  int rank_ = 0;
  Overlap overlap_ = Overlap::yes;
};

}  // namespace lathe
