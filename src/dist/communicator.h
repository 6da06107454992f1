#pragma once

#include <memory>

#include "dist/ranks.h"

namespace lathe {

// Asynchronous in-place collectives on device memory. Each starts after the work that is already on the
// backend's stream, and overlaps later work until wait(). They end in the order in which they started.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // `all` holds a shard of `bytes` for each rank. Each rank sends its own shard, and receives the others.
  virtual Ticket all_gather(void* all, int64_t bytes) = 0;
  // `all` holds a shard of `count` floats for each rank. Each rank's own shard becomes its sum over the
  // ranks. The other shards are left undefined.
  virtual Ticket reduce_scatter(float* all, int64_t count) = 0;
  virtual Ticket all_reduce(float* values, int64_t count) = 0;
  // Later work on the backend's stream sees the result.
  virtual void wait(Ticket ticket) = 0;
};

// For devices whose memory is the host's. Sums are taken in rank order, so they are deterministic.
std::unique_ptr<Communicator> connect_hosts(Ranks& ranks);

}  // namespace lathe
