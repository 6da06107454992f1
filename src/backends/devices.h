#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backends/backend.h"
#include "core/threads.h"

namespace lathe {

// The backends built into this program.
std::vector<std::string> backend_names();

// A line for each GPU, such as "cuda:0 (NVIDIA H100, sm_90, 79.2 GiB)". Empty on a machine without a driver.
std::vector<std::string> list_gpus();

// `device` is "auto" or a backend's name. The backend keeps using `threads`. With `deterministic`, a GPU
// gives the same bits every time, as the CPU always does.
std::unique_ptr<Backend> open_backend(const std::string& device, ThreadPool& threads,
                                      bool deterministic = false);

// The versions of CUDA, its driver and cuDNN, in words.
std::string cuda_versions();

// An optimisation that an environment variable turns off.
struct FastPath {
  std::string name, variable, value;
};

// Those that `backend` uses, in the order in which to try turning them off.
std::vector<FastPath> fast_paths_of(const Backend& backend);

// A GPU is current for one thread only, and other libraries change it. While this lives, the calling thread
// may use `backend`.
class DeviceScope {
 public:
  explicit DeviceScope(const Backend& backend);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  std::optional<int> gpu_before_;
};

}  // namespace lathe
