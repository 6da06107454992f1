// What `lathe info --check` asks of this backend.
#include "backends/cuda/backend.h"
#include "backends/cuda/gpus.h"
#include "backends/cuda/runtime/fast_paths.h"
#include "backends/cuda/vendor/cudnn_plan.h"
#include "core/error.h"

namespace lathe::cuda {

std::string versions() {
  const auto dotted = [](int version) { return fmt::format("{}.{}", version / 1000, version % 1000 / 10); };
  const std::string runtime = "runtime " + dotted(CUDART_VERSION);
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) return runtime + ", no driver";
  const int64_t cudnn = cudnn_version();
  return fmt::format(
      "{}, driver for {}, {}", runtime, dotted(driver),
      cudnn == 0 ? "no cuDNN" : fmt::format("cuDNN {}.{}.{}", cudnn / 10000, cudnn / 100 % 100, cudnn % 100));
}

std::vector<std::string> fast_path_names() { return {"cudnn", "graphs", "fusion", "overlap"}; }

}  // namespace lathe::cuda
