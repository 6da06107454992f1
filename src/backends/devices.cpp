#include "backends/devices.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>

#include "backends/cpu/backend.h"
#include "backends/cuda/backend.h"
#include "backends/reference/backend.h"
#include "core/error.h"
#include "core/progress.h"

namespace lathe {

std::vector<std::string> backend_names() {
  if (cuda::is_built()) return {"reference", "cpu", "cuda"};
  return {"reference", "cpu"};
}

std::vector<std::string> list_gpus() { return cuda::list_devices(); }

std::unique_ptr<Backend> open_backend(const std::string& device, ThreadPool& threads, bool deterministic) {
  if (device == "auto" && cuda::may_have_gpu()) {
    try {
      return cuda::open(deterministic);
    } catch (const InputError& error) {
      warn(fmt::format("using the CPU, because {}", error.what()));
    }
  }
  if (device == "auto" || device == "cpu") return cpu::open(threads, cpu::chosen_instruction_set());
  if (device == "reference") return reference::open();
  if (device != "cuda") fail_input("unknown device '{}'. Use auto, cpu or cuda.", device);
  try {
    return cuda::open(deterministic);
  } catch (const InputError& error) {
    fail_input("--device cuda: {} Or use --device cpu.", error.what());
  }
}

std::string cuda_versions() { return cuda::versions(); }

std::vector<FastPath> fast_paths_of(const Backend& backend) {
  std::vector<FastPath> paths;
  if (backend.name() == "cuda") {
    constexpr const char* kVariable = "LATHE_CUDA_DISABLE";
    const char* held = std::getenv(kVariable);
    const std::string already = held && *held ? std::string(held) + "," : "";
    const std::vector<std::string> names = cuda::fast_path_names();
    for (const std::string& name : names) paths.push_back({name, kVariable, already + name});
    paths.push_back({"more than one of CUDA's", kVariable, fmt::format("{}", fmt::join(names, ","))});
  } else if (backend.name() == "cpu") {
    if (cpu::uses_onednn(backend)) paths.push_back({"oneDNN", "LATHE_PRODUCTS", "own"});
    // Each instruction set is turned off by choosing the next slower one.
    const std::vector<const cpu::VectorKernels*> sets = cpu::instruction_sets();
    for (auto set = std::find(sets.begin(), sets.end(), &cpu::chosen_instruction_set());
         set + 1 != sets.end(); ++set)
      paths.push_back({(*set)->name, "LATHE_ISA", set[1]->name});
  }
  return paths;
}

DeviceScope::DeviceScope(const Backend& backend) {
  if (backend.name() == "cuda") gpu_before_ = cuda::switch_gpu();
}

DeviceScope::~DeviceScope() {
  if (gpu_before_) cuda::switch_gpu(gpu_before_);
}

}  // namespace lathe
