#pragma once

#include <cstdint>

#include "quant/block_format.h"

namespace lathe {

// Changes `blocks`, which hold a base's weights, to hold `count` weights that an adapter has moved a little.
// Most such updates are less than half a step of the grid, so rounding to the nearest value would undo them,
// and new scales would add the whole error of quantizing a second time. So a block keeps its scales, and each
// weight is rounded stochastically, which keeps the update on average. A weight that has not moved keeps its
// code. `key` decides the random choices.
void merge_into_blocks(const BlockFormat& format, const float* weights, int64_t count, uint64_t key,
                       void* blocks);

}  // namespace lathe
