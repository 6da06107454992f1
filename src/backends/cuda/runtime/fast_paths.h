#pragma once

#include <algorithm>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "core/error.h"

namespace lathe::cuda {

// LATHE_CUDA_DISABLE lists fast paths to leave out, to find which of them is at fault.
struct FastPaths {
  bool cudnn = true, graphs = true, fusion = true, overlap = true;

  FastPaths();
};

inline constexpr std::pair<std::string_view, bool FastPaths::*> kFastPathNames[] = {
    {"cudnn", &FastPaths::cudnn},
    {"graphs", &FastPaths::graphs},
    {"fusion", &FastPaths::fusion},
    {"overlap", &FastPaths::overlap}};

inline FastPaths::FastPaths() {
  const char* setting = std::getenv("LATHE_CUDA_DISABLE");
  for (std::string_view rest = setting ? setting : ""; !rest.empty();) {
    const std::string_view name = rest.substr(0, rest.find(','));
    rest.remove_prefix(std::min(name.size() + 1, rest.size()));
    const auto* entry = std::find_if(std::begin(kFastPathNames), std::end(kFastPathNames),
                                     [&](const auto& known) { return known.first == name; });
    if (entry == std::end(kFastPathNames))
      fail_input("LATHE_CUDA_DISABLE holds '{}'. List any of cudnn, graphs, fusion and overlap.", name);
    this->*entry->second = false;
  }
}

}  // namespace lathe::cuda
