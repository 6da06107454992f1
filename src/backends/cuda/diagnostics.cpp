// What `lathe info --check` asks of this backend.
#include "backends/cuda/backend.h"
#include "backends/cuda/runtime/context.h"
#include "backends/cuda/runtime/fast_paths.h"
#include "backends/cuda/vendor/cudnn_plan.h"
#include "core/error.h"

namespace lathe::cuda {
namespace {

std::string describe_cudnn() {
  try {
    const size_t version = cudnn_version();
    return fmt::format("cuDNN {}.{}.{}", version / 10000, version / 100 % 100, version % 100);
  } catch (const Error&) {
    return "no cuDNN";
  }
}

}  // namespace

std::string versions() {
  const auto dotted = [](int version) { return fmt::format("{}.{}", version / 1000, version % 1000 / 10); };
  const std::string runtime = "runtime " + dotted(CUDART_VERSION);
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) return runtime + ", no driver";
  return fmt::format("{}, driver for {}, {}", runtime, dotted(driver), describe_cudnn());
}

std::vector<std::string> fast_path_names() {
  std::vector<std::string> names;
  names.reserve(std::size(kFastPathNames));
  for (const auto& entry : kFastPathNames) names.emplace_back(entry.first);
  return names;
}

}  // namespace lathe::cuda
