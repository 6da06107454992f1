#pragma once

#include "models/config.h"
#include "ops/nn/heads.h"
#include "ops/nn/rope.h"

namespace lathe {

// Refuses heads that cannot be rotated.
void check_rotary_heads(const Config& config, const Heads& heads);

// Reads rope_theta, rope_scaling and rope_parameters: default, linear, llama3 and yarn.
RopeTableOp read_rope(const Config& config, int64_t head_width, int64_t context_length);
// The same for the part of a head that partial_rotary_factor gives.
RopeTableOp read_partial_rope(const Config& config, int64_t head_width, int64_t context_length);

// Phi-3's: partial, and default or longrope.
RopeTableOp read_longrope(const Config& config, int64_t head_width, int64_t context_length);

// For the families whose rope_parameters has a section for each kind of layer. Their older configs have
// rope_scaling for the full layers only, and the base under `theta_key`. The type may also be proportional.
RopeTableOp read_rope_of_kind(const Config& config, const std::string& kind, const std::string& theta_key,
                              int64_t head_width, int64_t context_length);

}  // namespace lathe
