#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "runtime/arena.h"
#include "runtime/device_context.h"
#include "runtime/executor.h"
#include "runtime/parameters/parameter_store.h"

namespace lathe {

// One set of weights on a device, and the programs that run on them. The programs share one arena, which is
// as large as the largest of them needs. One thread at a time may use a session and its programs.
class Session {
 public:
  // The caller opens `device` first, to check that a plan fits before anything is allocated. With
  // `zero_stage` the device's ranks train these parameters together; without it, each rank has a copy of its
  // own.
  Session(DeviceContext& device, std::vector<Parameter> parameters, ParameterSource source,
          std::optional<int64_t> zero_stage = {});

  DeviceContext& device() const { return device_; }
  Backend& backend() const { return *device_.backend; }
  ParameterStore& store() { return store_; }
  const ParameterStore& store() const { return store_; }
  const Arena& arena() const { return arena_; }

  // Loads the weights that `program` reads, and grows the arena if it has to. `caches` are a KV cache's
  // layers, for a program that decodes. The program stays bound until the result is dropped. Dropping it does
  // not touch the session, so any thread may do that at any time.
  std::shared_ptr<Executor> bind(Program program, std::span<const Tensor> caches = {});

  // Gives back the part of the arena that only dropped programs needed. It keeps `next_bytes` for a program
  // that is about to be bound, so that replacing one with its like does not move the arena.
  void trim_arena(int64_t next_bytes = 0);
  // How many more bytes of activations binding `program` would allocate.
  int64_t arena_growth(const Program& program) const;

 private:
  DeviceContext& device_;
  Arena arena_;  // outlives the store, whose communicator may still be writing to it after a failure
  ParameterStore store_;
  std::vector<std::weak_ptr<const Executor>> programs_;
};

}  // namespace lathe
