#include "backends/cuda/gpus.h"

#include <algorithm>

#include "backends/cuda/backend.h"
#include "core/error.h"
#include "core/os/launcher.h"
#include "core/progress.h"

namespace lathe::cuda {
namespace {

// Our kernels' static shared arrays are smaller than this.
constexpr int64_t kStaticSharedBytes = 2 << 10;

// The runtime gives the same error for a driver that is missing as for one that is too old.
bool lacks_driver(cudaError_t status) {
  return status == cudaErrorInsufficientDriver && driver_version() == 0;
}

const char* cause_and_remedy(cudaError_t status) {
  switch (status) {
    case cudaErrorSystemDriverMismatch:
      return "Its library and its kernel module differ in version, as they do after an upgrade. Reboot.";
    case cudaErrorCompatNotSupportedOnDevice:
      return "A forward-compatibility libcuda is loaded, which this GPU does not support. Remove the "
             "cuda-compat package, or take its folder out of LD_LIBRARY_PATH. After a driver upgrade, "
             "reboot.";
    case cudaErrorUnknown:
      return "This often follows a suspend or a driver upgrade. Reload the nvidia_uvm kernel module, or "
             "reboot.";
    case cudaErrorSystemNotReady: return "On a machine with NVSwitch, start nvidia-fabricmanager.";
    case cudaErrorStubLibrary:
      return "The toolkit's stub of libcuda is loaded. Take its stubs folder out of LD_LIBRARY_PATH.";
    default: return "Check nvidia-smi.";
  }
}

}  // namespace

int driver_version() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

int count_gpus() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess && count > 0) return count;
  if (lacks_driver(status))
    fail_input("there is no NVIDIA driver (libcuda.so.1). Install one for CUDA {}.", CUDART_VERSION / 1000);
  if (status == cudaErrorInsufficientDriver) {
    const int driver = driver_version();
    fail_input("the NVIDIA driver is for CUDA {}.{}, and this build needs CUDA {}. Update the driver.",
               driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
  }
  if (status == cudaSuccess || status == cudaErrorNoDevice)
    fail_input("the NVIDIA driver offers no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES.");
  fail_input("the NVIDIA driver failed with error {} ({}). {}", static_cast<int>(status),
             cudaGetErrorString(status), cause_and_remedy(status));
}

int attribute(cudaDeviceAttr name, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, device), "describing the GPU");
  return value;
}

cudaDeviceProp properties_of(int device) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device), "describing the GPU");
  return properties;
}

Device device_of(int index, const cudaDeviceProp& gpu) {
  return {index, gpu.major * 10 + gpu.minor, gpu.multiProcessorCount,
          static_cast<int64_t>(gpu.sharedMemPerBlockOptin) - kStaticSharedBytes,
          static_cast<int64_t>(gpu.totalGlobalMem)};
}

std::string title_of(const cudaDeviceProp& p) {
  return fmt::format("{}, sm_{}{}, {}", p.name, p.major, p.minor, format_bytes(p.totalGlobalMem));
}

Device describe_device(int device) { return device_of(device, properties_of(device)); }

bool may_have_gpu() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  return status == cudaSuccess ? count > 0 : status != cudaErrorNoDevice && !lacks_driver(status);
}

std::vector<std::string> list_devices() {
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess) return {};
  std::vector<std::string> titles(count);
  for (int i = 0; i < count; ++i) titles[i] = fmt::format("cuda:{} ({})", i, title_of(properties_of(i)));
  return titles;
}

// A failure shows in the calls that follow.
int switch_gpu(std::optional<int> index) noexcept {
  int before = 0, count = 0;
  cudaGetDevice(&before);
  cudaGetDeviceCount(&count);
  cudaSetDevice(index.value_or(local_rank() % std::max(count, 1)));
  return before;
}

}  // namespace lathe::cuda
