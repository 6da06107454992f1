#pragma once

#include <string_view>

#include "ops/operands.h"

namespace lathe {

// total += the sum of x's elements, or of their squares. Both are f32 and dense.
struct SumOp {
  bool squares = false;

  static constexpr std::string_view kName = "sum";
  template <class T>
  struct Operands {
    Read<T> x;
    Updated<T> total;
  };
};

// total += x, element by element.
struct AccumulateOp {
  static constexpr std::string_view kName = "accumulate";
  template <class T>
  struct Operands {
    Read<T> x;
    Updated<T> total;
  };
};

}  // namespace lathe
