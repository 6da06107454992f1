#pragma once

#include <string_view>

#include "ops/operands.h"

namespace lathe {

// Moves an activation between the tensor ranks. The session's TensorGroup runs it; no backend has a kernel
// for it. A rank's own rows are TensorRank::share_of() the tokens.
//
// A value that every rank holds whole has, on each rank, only a term of its gradient. So a gather's backward
// is a reduce-scatter, and the gradients of replicated parameters are summed once, at the end of a step.
struct CollectiveOp {
  enum class Action : uint8_t {
    all_reduce,      // whole = the sum of the ranks' terms
    reduce_scatter,  // y = the own rows of that sum, with `whole` as a buffer
    gather_rows,     // y = every rank's x, one under another
    keep_own_rows,   // y = the own rows of x
    pad_own_rows,    // y = x in the own rows, and zeros in the others
    gather_columns,  // y = every rank's x, side by side. `whole` is a buffer with an equal share for each
  };

  Action action = Action::all_reduce;

  std::string_view name() const {
    constexpr std::string_view kNames[] = {"all_reduce",    "reduce_scatter", "gather_rows",
                                           "keep_own_rows", "pad_own_rows",   "gather_columns"};
    return kNames[static_cast<int>(action)];
  }

  static constexpr std::string_view kName = "collective";
  template <class T>
  struct Operands {
    Read<T> x;
    Reuse<T> terms;
    Written<T> whole, y;
  };
};

}  // namespace lathe
