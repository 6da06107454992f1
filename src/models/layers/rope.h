#pragma once

#include "models/config.h"
#include "ops/nn/heads.h"
#include "ops/nn/rope.h"

namespace lathe {

// Refuses heads that cannot be rotated.
void check_rotary_heads(const Config& config, const Heads& heads);

// Reads rope_theta, rope_scaling and rope_parameters: default, linear, llama3 and yarn.
RopeTableOp read_rope(const Config& config, int64_t head_width, int64_t context_length);

}  // namespace lathe
