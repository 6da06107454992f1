#pragma once

#include "models/config.h"
#include "ops/ops.h"

namespace lathe {

// Reads rope_theta, rope_scaling and rope_parameters: default, linear, llama3 and yarn.
RopeTableOp read_rope(const Config& config, int64_t head_width, int64_t context_length);

}  // namespace lathe
