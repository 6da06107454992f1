#pragma once

#include <memory>

#include "core/dtype.h"
#include "dist/ranks.h"

namespace lathe {

// Device memory that goes to, or comes from, one other rank of the group. An empty one is left out.
struct Transfer {
  int peer = 0;
  void* data = nullptr;
  int64_t bytes = 0;
};

// Asynchronous in-place collectives on device memory. Each starts after the work that is already on the
// backend's stream, and overlaps later work until wait(). They end in the order in which they started.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // `all` holds a shard of `bytes` for each rank. Each rank sends its own shard, and receives the others.
  virtual Ticket all_gather(void* all, int64_t bytes) = 0;
  // `all` holds a shard of `count` values for each rank. Each rank's own shard becomes its sum over the
  // ranks. The other shards are left undefined. Sums are of f32, bf16 or f16.
  virtual Ticket reduce_scatter(void* all, int64_t count, DType type) = 0;
  virtual Ticket all_reduce(void* values, int64_t count, DType type) = 0;
  Ticket reduce_scatter(float* all, int64_t count) { return reduce_scatter(all, count, DType::f32); }
  Ticket all_reduce(float* values, int64_t count) { return all_reduce(values, count, DType::f32); }
  // Only the peers take part. A send may not end until its peer receives, so two ranks that send to each
  // other must each do both in one call.
  virtual Ticket send_receive(Transfer out, Transfer in) = 0;
  Ticket send(Transfer out) { return send_receive(out, {}); }
  Ticket receive(Transfer in) { return send_receive({}, in); }
  // Later work on the backend's stream sees the result.
  virtual void wait(Ticket ticket) = 0;
};

// For devices whose memory is the host's. Sums are taken in f32 and in rank order, so they are deterministic.
std::unique_ptr<Communicator> connect_hosts(Ranks& ranks);

}  // namespace lathe
