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
  // LongRoPE: a sequence of more than `short_length` tokens has these frequencies at all its positions. The
  // op must then be given whole sequences.
  std::vector<double> long_frequencies = {};
  int64_t short_length = 0;

  // The row that has position `short_length` if, and only if, the sequence of this row is long.
  static constexpr int64_t telling_row(int64_t row, int64_t position, int64_t short_length) {
    return row - position + short_length;
  }

  static constexpr std::string_view kName = "rope_table";
  template <class T>
  struct Operands {
    Read<T> positions;
    Written<T> table;
  };
};

// Rotates the pairs (j, j + table.cols / 2) of each query and key head. A head's columns from table.cols on
// pass through. With `inverse` it is its own backward.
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
