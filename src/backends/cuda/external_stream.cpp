#include "backends/cuda/external_stream.h"

#include <map>

#include "backends/cuda/matmul/matmul.h"
#include "backends/cuda/runtime/fusion.h"

namespace lathe::cuda {
namespace {

// What outlives a launch. Each thread has its own, as the chosen algorithms have no lock.
struct ExternalGpu {
  Device device;
  std::shared_ptr<CublasLt> cublaslt;
};

const ExternalGpu& gpu_of(int device) {
  // Never freed: CUDA may have shut down before a thread ends.
  thread_local auto& gpus = *new std::map<int, ExternalGpu>;
  if (!gpus.contains(device)) gpus[device] = {describe_device(device), open_cublaslt()};
  return gpus[device];
}

}  // namespace

bool has_kernels_for(int device) {
  return cudaSetDevice(device) == cudaSuccess && compiled_architecture() != 0;
}

void launch_on_external_stream(const ExternalStream& where, const Op& op, std::span<const Tensor> operands,
                               const Limits& limits) {
  check(cudaSetDevice(where.device), "choosing the GPU");
  const ExternalGpu& gpu = gpu_of(where.device);
  Context c{.device = gpu.device,
            .stream = static_cast<cudaStream_t>(where.stream),
            .cublaslt = gpu.cublaslt.get()};
  const int64_t bytes =
      dispatch([&]<class Kind>(const Kind& kind) { return workspace(kind, by_name<Kind>(operands), c); }, op);
  c.scratch = where.allocate(Context::kScratchBytes + bytes);
  launch_op(op, operands, {static_cast<std::byte*>(c.scratch) + Context::kScratchBytes, limits}, c);
}

}  // namespace lathe::cuda
