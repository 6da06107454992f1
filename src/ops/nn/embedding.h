#pragma once

#include <string_view>

#include "ops/operands.h"

namespace lathe {

// y[i] = table[ids[i]]. It also picks the scored rows of an activation.
struct EmbeddingOp {
  static constexpr std::string_view kName = "embedding";
  template <class T>
  struct Operands {
    Read<T> ids;
    Table<T> table;
    Written<T> y;
  };
};

// d_table[ids[i]] += dy[i]
struct EmbeddingBackwardOp {
  static constexpr std::string_view kName = "embedding_backward";
  template <class T>
  struct Operands {
    Read<T> ids, dy;
    Updated<T> d_table;
  };
};

// y[rows[i]] = x[i], and zero elsewhere. `rows` rises strictly.
struct ScatterRowsOp {
  static constexpr std::string_view kName = "scatter_rows";
  template <class T>
  struct Operands {
    Read<T> rows, x;
    Written<T> y;
  };
};

}  // namespace lathe
