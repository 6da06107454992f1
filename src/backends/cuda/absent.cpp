// Takes the place of this folder in a build without CUDA.
#include "backends/cuda/backend.h"
#include "backends/cuda/external_stream.h"
#include "core/error.h"

namespace lathe::cuda {

bool is_built() { return false; }

bool may_have_gpu() { return false; }

std::vector<std::string> list_devices() { return {}; }

std::string versions() { return "not built"; }

std::vector<std::string> fast_path_names() { return {}; }

int switch_gpu(std::optional<int>) noexcept { return 0; }

std::unique_ptr<Backend> open(bool) {
  fail_input("this build has no CUDA backend. Install the CUDA toolkit and build again.");
}

bool has_kernels_for(int) { return false; }

void launch_on_external_stream(const ExternalStream&, const Op&, std::span<const Tensor>, const Limits&) {
  open(false);
}

}  // namespace lathe::cuda
