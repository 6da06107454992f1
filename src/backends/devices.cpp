#include "backends/devices.h"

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

DeviceScope::DeviceScope(const Backend& backend) {
  if (backend.name() == "cuda") gpu_before_ = cuda::switch_gpu();
}

DeviceScope::~DeviceScope() {
  if (gpu_before_) cuda::switch_gpu(gpu_before_);
}

}  // namespace lathe
