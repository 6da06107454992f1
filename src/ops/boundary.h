#pragma once

#include <cstdint>
#include <string_view>

#include "ops/operands.h"

namespace lathe {

// A value that crosses between two stages of a pipeline. The executor copies it into the next message to the
// neighbour, or out of the last one; no backend has a kernel for it. It has one of the two operands.
struct BoundaryOp {
  bool sends = false;
  bool backward = false;  // towards the first stage

  std::string_view name() const { return sends ? "send" : "receive"; }

  static constexpr std::string_view kName = "boundary";
  template <class T>
  struct Operands {
    Read<T> sent;
    Written<T> received;
  };
};

}  // namespace lathe
