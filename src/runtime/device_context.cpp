#include "runtime/device_context.h"

#include "backends/devices.h"
#include "core/error.h"

namespace lathe {

DeviceContext::DeviceContext(const DeviceOptions& options)
    : ranks(options.ranks ? options.ranks : std::make_shared<Ranks>()),
      threads(options.threads),
      backend(open_backend(options.device, threads, options.deterministic)),
      compute_dtype(options.compute_dtype.value_or(backend->default_compute_dtype())),
      trace(options.trace ? std::make_unique<Trace>(*backend) : nullptr) {
  backend->activation_type(
      compute_dtype);  // refuses an arithmetic that the device lacks, before any download
}

std::string DeviceContext::description() const {
  return fmt::format("{} in {}", backend->description(), name_of(compute_dtype));
}

}  // namespace lathe
