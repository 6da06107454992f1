#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>

#include "backends/backend.h"
#include "core/threads.h"
#include "dist/mesh.h"
#include "runtime/trace.h"

namespace lathe {

struct DeviceOptions {
  std::string device = "auto";
  std::optional<DType> compute_dtype;  // default: the device's fastest
  int threads = 0;                     // default: the CPUs this process may use
  bool trace = false;
  bool deterministic = false;
  std::shared_ptr<Ranks> ranks;  // default: this process alone
  bool int8_cache = false;       // else the KV cache is in the backend's type for the compute dtype
  Parallelism parallelism;
};

// The backend, threads, ranks and compute dtype that work runs with.
struct DeviceContext {
  // `custom`, if given, is used instead of the backend that `options` names.
  explicit DeviceContext(const DeviceOptions& options = {}, std::unique_ptr<Backend> custom = nullptr);

  const std::shared_ptr<Ranks> ranks;  // all of the launch; never null
  const Mesh mesh;
  ThreadPool threads;
  const std::unique_ptr<Backend> backend;
  const DType compute_dtype;
  const bool int8_cache;
  const std::unique_ptr<Trace> trace;  // may be null

  // Such as "cpu (avx2, 8 threads) in f32".
  std::string description() const;

  // For the mesh's group along `axis`. It is connected on first use, which all ranks of that group must reach
  // together.
  Communicator& communicator(MeshAxis axis);

 private:
  std::array<std::unique_ptr<Communicator>, 3> communicators_;
};

}  // namespace lathe
