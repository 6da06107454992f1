#include "runtime/device_context.h"

#include "backends/devices.h"
#include "core/error.h"

namespace lathe {

DeviceContext::DeviceContext(const DeviceOptions& options, std::unique_ptr<Backend> custom)
    : ranks(options.ranks ? options.ranks : std::make_shared<Ranks>()),
      mesh(*ranks, options.parallelism),
      threads(options.threads),
      backend(custom ? std::move(custom) : open_backend(options.device, threads, options.deterministic)),
      compute_dtype(options.compute_dtype.value_or(backend->default_compute_dtype())),
      int8_cache(options.int8_cache),
      trace(options.trace ? std::make_unique<Trace>(*backend) : nullptr) {
  // Refuses a compute dtype that the device lacks, before any download.
  backend->activation_type(compute_dtype);
}

std::string DeviceContext::description() const {
  return fmt::format("{} in {}", backend->description(), name_of(compute_dtype));
}

Communicator& DeviceContext::communicator(MeshAxis axis) {
  std::unique_ptr<Communicator>& communicator = communicators_[static_cast<size_t>(axis)];
  if (!communicator) communicator = backend->connect(mesh.along(axis));
  return *communicator;
}

}  // namespace lathe
