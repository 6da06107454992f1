#include <fmt/format.h>
#include <fmt/ranges.h>

#include "backends/cpu/backend.h"
#include "backends/devices.h"
#include "cli/command.h"
#include "core/json.h"
#include "core/progress.h"
#include "lathe/version.h"

namespace lathe::cli {

int info(Invocation& call) {
  bool json = false;
  call.flags.add("--json", json, "Print one JSON line");
  if (!call.parse()) return kDone;
  const DeviceContext& device = call.device();
  std::vector<std::string> sets;
  for (const cpu::VectorKernels* set : cpu::instruction_sets()) sets.emplace_back(set->name);
  const std::vector<std::string> backends = backend_names();
  std::vector<std::string> devices = list_gpus();
  devices.insert(devices.begin(), "cpu");
  const char* chosen = cpu::chosen_instruction_set().name;
  const int64_t memory = device.backend->available_memory();
  if (json) {
    print(to_line({{"version", version()},
                   {"backends", backends},
                   {"devices", devices},
                   {"device", device.backend->name()},
                   {"dtype", name_of(device.compute_dtype)},
                   {"instruction_set", chosen},
                   {"instruction_sets", sets},
                   {"threads", device.threads.size()},
                   {"available_bytes", memory}}) +
          "\n");
  } else {
    print(
        fmt::format("lathe {}\nbackends:         {}\ndevices:          {}\nin use:           {}, {} "
                    "available\ninstruction set:  {} (of {})\n",
                    version(), fmt::join(backends, ", "), fmt::join(devices, ", "), device.description(),
                    format_bytes(memory), chosen, fmt::join(sets, ", ")));
  }
  return kDone;
}

}  // namespace lathe::cli
