#pragma once

#include <string_view>

#include "ops/operands.h"

namespace lathe {

// Makes a copy of a plain weight in the type and layout of `copy`.
struct DeriveOp {
  static constexpr std::string_view kName = "derive";
  template <class T>
  struct Operands {
    Read<T> weight;
    Written<T> copy;
  };
};

}  // namespace lathe
