#pragma once

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "core/error.h"

namespace lathe::cuda {

// LATHE_CUDA_DISABLE lists fast paths to leave out, to find which of them is at fault.
struct FastPaths {
  bool cudnn = true, graphs = true, fusion = true, overlap = true;

  FastPaths() {
    const char* setting = std::getenv("LATHE_CUDA_DISABLE");
    for (std::string_view rest = setting ? setting : ""; !rest.empty();) {
      const std::string_view name = rest.substr(0, rest.find(','));
      rest.remove_prefix(std::min(name.size() + 1, rest.size()));
      named(name) = false;
    }
  }

  bool& named(std::string_view name) {
    if (name == "cudnn") return cudnn;
    if (name == "graphs") return graphs;
    if (name == "fusion") return fusion;
    if (name == "overlap") return overlap;
    fail_input("LATHE_CUDA_DISABLE holds '{}'. List any of cudnn, graphs, fusion and overlap.", name);
  }
};

}  // namespace lathe::cuda
