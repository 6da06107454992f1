#pragma once

#include <cstdint>
#include <string_view>

#include "ops/operands.h"

namespace lathe {

// A move of a parameter or its gradient between ranks. The parameter store runs it; no backend has a kernel
// for it. A buffer holds one shard for each rank: the actions that make one write `fresh`.
struct ShardOp {
  enum class Action : uint8_t {
    gather,   // starts to fill a buffer with the parameter
    arrive,   // waits for that
    clear,    // zeroes a buffer for the gradient
    reduce,   // starts to sum a gradient over the ranks
    collect,  // waits for that, and adds this rank's part to its shard
  };

  Action action = Action::gather;
  int32_t parameter = 0;

  std::string_view name() const {
    constexpr std::string_view kNames[] = {"gather", "arrive", "clear", "reduce", "collect"};
    return kNames[static_cast<int>(action)];
  }

  static constexpr std::string_view kName = "shard";
  template <class T>
  struct Operands {
    Written<T> fresh;
    Updated<T> buffer;
  };
};

}  // namespace lathe
