#include "runtime/device_context.h"

#include "backends/devices.h"
#include "core/error.h"

namespace lathe {

Machine::Machine(const MachineOptions& options)
    : ranks(options.ranks ? options.ranks : std::make_shared<Ranks>()),
      threads(options.threads),
      backend(open_backend(options.device, threads, options.deterministic)),
      arithmetic(options.arithmetic.value_or(backend->default_arithmetic())),
      trace(options.trace ? std::make_unique<Trace>(*backend) : nullptr) {
  backend->activation_type(arithmetic);  // refuses an arithmetic that the device lacks, before any download
}

std::string Machine::description() const {
  return fmt::format("{} in {}", backend->description(), name_of(arithmetic));
}

}  // namespace lathe
