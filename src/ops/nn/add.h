#pragma once

#include <string_view>

#include "ops/operands.h"

namespace lathe {

struct AddOp {
  static constexpr std::string_view kName = "add";
  template <class T>
  struct Operands {
    Reuse<T> a, b;
    Written<T> y;
  };
};

}  // namespace lathe
