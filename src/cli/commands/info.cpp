#include <fmt/format.h>
#include <fmt/ranges.h>

#include "backends/cpu/backend.h"
#include "backends/devices.h"
#include "check/self_check.h"
#include "check/system_report.h"
#include "cli/command.h"
#include "core/json.h"
#include "core/progress.h"
#include "lathe/error.h"
#include "lathe/version.h"
#include "quant/fp8.h"

namespace lathe::cli {
namespace {

std::string setting_of(const FastPath& path) { return path.variable + "=" + path.value; }

std::string line_of(const TrialResult& result) {
  const Trial& trial = result.trial;
  std::string line = fmt::format(
      "  {:<44}{:<8}{}\n", trial.name(), result.passed() ? "ok" : "FAILED",
      result.failure.empty() ? fmt::format("error {:.1e}, limit {:.1e}", result.error, trial.tolerance())
                             : result.failure);
  if (result.culprit)
    line += fmt::format("    The fast path at fault is {}. To turn it off, set {}.\n", result.culprit->name,
                        setting_of(*result.culprit));
  return line;
}

Json row_of(const TrialResult& result) {
  Json row{{"name", result.trial.name()},
           {"passed", result.passed()},
           {"error", result.error},
           {"limit", result.trial.tolerance()}};
  if (!result.failure.empty()) row["failure"] = result.failure;
  if (result.culprit)
    row.update(Json{{"fast_path", result.culprit->name}, {"setting", setting_of(*result.culprit)}});
  return row;
}

// Runs every trial, and returns whether all passed. Without `json`, each line is printed as it comes, so that
// it is there even if the next trial hangs.
bool check_device(Invocation& call, Json* json) {
  const DeviceContext& device = call.device();
  const auto show = [&](const std::string& text) {
    if (!json) print(text);
  };
  for (const auto& [name, value] : system_report()) {
    show(fmt::format("{:<18}{}\n", name + ":", value));
    if (json) (*json)[name] = value;
  }
  const OpenDevice open = [&](DType type) {
    return std::make_unique<DeviceContext>(
        DeviceOptions{.device = device.backend->name(),
                      .compute_dtype = type,
                      .threads = device.threads.size(),
                      .deterministic = call.device_options().deterministic});
  };
  const std::vector<FastPath> fast_paths = fast_paths_of(*device.backend);
  const std::vector<DType> types = call.device_options().compute_dtype
                                       ? std::vector{device.compute_dtype}
                                       : std::vector{DType::f32, DType::bf16, DType::f16, DType::e4m3};
  show("\nA tiny model, against the reference:\n");
  int64_t failed = 0, unexplained = 0;
  for (const DType type : types) {
    try {
      device.backend->activation_type(type);
    } catch (const InputError&) {
      show(fmt::format("  {} is left out, as this device lacks it\n", name_of(type)));
      continue;
    }
    for (const Trial& trial : trials_in(type, type == device.compute_dtype && !is_fp8(type))) {
      const TrialResult result = run_trial(trial, open, fast_paths);
      failed += !result.passed();
      unexplained += !result.passed() && !result.culprit;
      show(line_of(result));
      if (json) (*json)["checks"].push_back(row_of(result));
    }
  }
  if (json) (*json)["passed"] = failed == 0;
  // After a fault in a kernel, a GPU fails everything else that the process asks of it.
  if (unexplained > 0 && !fast_paths.empty())
    show(fmt::format("No fast path could be singled out for {} of them. Try again with {}.\n", unexplained,
                     setting_of(fast_paths.back())));
  show(failed == 0 ? "All agree.\n"
                   : fmt::format("{} failed. Please put all of this output in a bug report.\n", failed));
  return failed == 0;
}

}  // namespace

int info(Invocation& call) {
  bool json = false, check = false;
  call.flags.add("--json", json, "Print one JSON line");
  call.flags.add("--check", check,
                 "Train and sample a tiny model on the device, and compare with the reference");
  if (!call.parse()) return kDone;
  const DeviceContext& device = call.device();
  std::vector<std::string> sets;
  for (const cpu::VectorKernels* set : cpu::instruction_sets()) sets.emplace_back(set->name);
  const std::vector<std::string> backends = backend_names();
  std::vector<std::string> devices = list_gpus();
  devices.insert(devices.begin(), "cpu");
  const char* chosen = cpu::chosen_instruction_set().name;
  const int64_t memory = device.backend->available_memory();
  Json facts{{"version", version()},
             {"backends", backends},
             {"devices", devices},
             {"device", device.backend->name()},
             {"dtype", name_of(device.compute_dtype)},
             {"instruction_set", chosen},
             {"instruction_sets", sets},
             {"threads", device.threads.size()},
             {"available_bytes", memory}};
  if (!json) {
    print(
        fmt::format("lathe {}\nbackends:         {}\ndevices:          {}\nin use:           {}, {} "
                    "available\ninstruction set:  {} (of {})\n",
                    version(), fmt::join(backends, ", "), fmt::join(devices, ", "), device.description(),
                    format_bytes(memory), chosen, fmt::join(sets, ", ")));
  }
  const bool passed = !check || check_device(call, json ? &facts : nullptr);
  if (json) print(to_line(facts) + "\n");
  return passed ? kDone : kFailed;
}

}  // namespace lathe::cli
