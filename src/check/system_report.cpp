#include "check/system_report.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/utsname.h>

#include <cstdlib>
#include <fstream>

#include "backends/devices.h"

namespace lathe {
namespace {

// From a file of `KEY=VALUE` or `KEY : VALUE` lines.
std::string value_in(const char* file, std::string_view key) {
  std::ifstream lines(file);
  for (std::string line; std::getline(lines, line);) {
    const size_t begin = line.find_first_not_of("=:\" \t", key.size());
    if (line.starts_with(key) && begin != line.npos) return line.substr(begin, line.find('"', begin) - begin);
  }
  return "unknown";
}

}  // namespace

std::vector<std::pair<std::string, std::string>> system_report() {
  utsname kernel{};
  ::uname(&kernel);
  std::vector<std::string> variables;
  for (const char* name : {"LATHE_ISA", "LATHE_PRODUCTS", "LATHE_CUDA_DISABLE", "CUDA_VISIBLE_DEVICES"}) {
    if (const char* value = std::getenv(name)) variables.push_back(fmt::format("{}={}", name, value));
  }
  return {{"compiler", __VERSION__},
          {"system", fmt::format("{}, {} {} on {}", value_in("/etc/os-release", "PRETTY_NAME"),
                                 kernel.sysname, kernel.release, kernel.machine)},
          {"cpu", value_in("/proc/cpuinfo", "model name")},
          {"cuda", cuda_versions()},
          {"environment", variables.empty() ? "nothing set" : fmt::format("{}", fmt::join(variables, " "))}};
}

}  // namespace lathe
