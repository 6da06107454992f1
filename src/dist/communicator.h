#pragma once

#include <memory>

#include "dist/ranks.h"

namespace lathe {

// Collectives in place on a device's memory. Each starts after the work that is already on the backend's
// stream, and runs beside later work until wait(). They end in the order in which they started.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // `all` holds a part of `bytes` for each rank. Everyone gets everyone's own part.
  virtual Ticket all_gather(void* all, int64_t bytes) = 0;
  // `all` holds a part of `count` for each rank. Each rank's own part becomes the sum of that part over the
  // ranks, and the other parts are left undefined.
  virtual Ticket reduce_scatter(float* all, int64_t count) = 0;
  virtual Ticket all_reduce(float* values, int64_t count) = 0;
  // Later work on the backend's stream sees the result.
  virtual void wait(Ticket ticket) = 0;
};

// For devices whose memory is the host's. Sums are taken in rank order, so they repeat.
std::unique_ptr<Communicator> connect_hosts(Ranks& ranks);

}  // namespace lathe
