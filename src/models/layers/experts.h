#pragma once

#include <string>

#include "models/config.h"
#include "models/description.h"

namespace lathe {

// Reads the keys that the families share. `width_key` names an expert's width, and `mlp` lends its activation
// and initial weights.
ExpertsSpec read_experts(const Config& config, int64_t default_count, const std::string& width_key,
                         const MlpSpec& mlp);

// The layer's mixture of experts, or its MLP if it has none. x: [tokens, width].
Value experts_or_mlp(const Scope& s, Value x, const LayerSpec& layer);

// LLaMA's block, with experts_or_mlp().
Value experts_block(const Scope& s, Value x, Value angles, const LayerSpec& layer);

}  // namespace lathe
