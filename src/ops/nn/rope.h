#pragma once

#include <string_view>
#include <vector>

#include "ops/nn/heads.h"
#include "ops/operands.h"

namespace lathe {

// table[i] = scale * [cos(angles) | sin(angles)] in f32, with angles = positions[i] * frequencies in double.
struct RopeTableOp {
  std::vector<double> frequencies;
  float scale = 1;

  static constexpr std::string_view kName = "rope_table";
  template <class T>
  struct Operands {
    Read<T> positions;
    Written<T> table;
  };
};

// Rotates the pairs (j, j + width / 2) of each query and key head. With `inverse` it is its own backward.
struct RopeOp {
  Heads heads;
  bool inverse = false;

  static constexpr std::string_view kName = "rope";
  template <class T>
  struct Operands {
    Reuse<T> qkv;
    Read<T> table;
    Written<T> y;
  };
};

}  // namespace lathe
