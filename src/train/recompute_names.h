#pragma once

#include <string_view>

#include "graph/program.h"

namespace lathe {

// The words of --recompute, in the order of the levels. Checkpoints store them.
inline constexpr std::string_view kRecomputeNames[] = {"none", "cheap", "mlp", "blocks"};
static_assert(std::size(kRecomputeNames) == static_cast<size_t>(Recompute::blocks) + 1);

constexpr std::string_view name_of(Recompute level) { return kRecomputeNames[static_cast<int>(level)]; }

}  // namespace lathe
