#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace lathe {

// What this rank sends to one other rank, and where it puts what that rank sends. Either may be empty.
struct PeerMessage {
  std::span<const std::byte> out;
  std::span<std::byte> in;
};

// Moves bytes between the ranks of one launch. One call at a time.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  // All-to-all: one message for each rank; this rank's own is ignored. Throws if a rank has failed, or names
  // those that have not answered after `timeout` seconds.
  virtual void exchange(std::span<const PeerMessage> messages, double timeout) = 0;
  // Makes a running exchange() throw. Any thread may call it.
  virtual void interrupt() = 0;
  // Tells the other ranks that this one ends with `message`. Returns whether it is the one to show it.
  virtual bool announce_failure(const std::string& message, bool bad_input) = 0;
};

// The ranks that mpirun or srun started.
std::unique_ptr<Transport> open_mpi();

}  // namespace lathe
