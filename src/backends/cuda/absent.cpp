// Takes the place of this folder in a build without CUDA.
#include <unistd.h>

#include <cstdlib>

#include "backends/cuda/backend.h"
#include "backends/cuda/external_stream.h"
#include "core/error.h"

namespace lathe::cuda {

bool is_built() { return false; }

// The driver's kernel module makes this file.
bool may_have_gpu() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return !(visible && !*visible) && access("/dev/nvidiactl", F_OK) == 0;
}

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
