#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "ops/operands.h"

namespace lathe {

// `count` runs of `width` columns. Run i goes from column from + i * from_step to column to + i * to_step.
// Both steps are at least `width`.
struct ColumnMove {
  bool from_b = false;
  int64_t from = 0, to = 0, width = 0;
  int64_t count = 1, from_step = width, to_step = width;
};

// y = base + the moved columns of a and b. Splits, joins and reorders. `b` and `base` are optional. Moves
// that land on one column add up, so the op with its moves reversed is its backward.
struct GatherColumnsOp {
  static constexpr size_t kMaxMoves = 8;

  std::vector<ColumnMove> moves;

  // The backward op for `a` or for `b`. It takes dy as its `a`.
  GatherColumnsOp reversed(bool for_b) const {
    GatherColumnsOp op;
    for (const ColumnMove& m : moves) {
      if (m.from_b == for_b)
        op.moves.push_back({false, m.to, m.from, m.width, m.count, m.to_step, m.from_step});
    }
    return op;
  }

  static constexpr std::string_view kName = "gather_columns";
  template <class T>
  struct Operands {
    Read<T> a, b;
    Reuse<T> base;
    Written<T> y;
  };
};

}  // namespace lathe
