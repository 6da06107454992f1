#pragma once

#include <optional>
#include <vector>

#include "backends/backend.h"

namespace lathe {

// Moves parameters and gradients between ranks. `mine` is always this rank's shard of a parameter, and
// `whole` a buffer with a shard for each rank.
class Shards {
 public:
  Shards(Backend& backend, Ranks& ranks, size_t parameters);

  Ranks& ranks() const { return ranks_; }

  // `whole` may be of a narrower type than `mine`.
  void start_gather(int32_t parameter, const Tensor& mine, const Tensor& whole);
  void await_gather(int32_t parameter) { await(gathers_[parameter]); }

  // Afterwards this rank has the sum of its own shard only.
  void start_reduce(int32_t parameter, const Tensor& mine, void* whole);
  // Waits, and adds that sum to `mine`.
  void collect(int32_t parameter, const Tensor& mine, void* whole);

  // Afterwards every rank has the sum of all these f32 values.
  void start_sum(const Tensor& values);
  void await_sums() { await(last_sum_); }

 private:
  void await(const std::optional<Ticket>& ticket) {
    if (ticket) communicator_->wait(*ticket);
  }
  Tensor own_part(const Tensor& mine, void* whole, DType type) const;

  Backend& backend_;
  Ranks& ranks_;
  std::unique_ptr<Communicator> communicator_;
  std::vector<std::optional<Ticket>> gathers_, reduces_;  // by parameter
  std::optional<Ticket> last_sum_;
};

}  // namespace lathe
