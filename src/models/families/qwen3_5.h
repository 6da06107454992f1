#pragma once

#include <functional>

#include "models/description.h"
#include "models/registry.h"

// What Qwen3.5 shares with its mixture of experts.
namespace lathe {

// Reads all but experts. Defaults that `config` already has are kept.
DecoderSpec read_qwen3_5_spec(const Config& config);

// The second half of a block, between its norm and its residual addition.
using FeedForward = std::function<Value(const Scope& s, Value x, const LayerSpec& layer)>;

Architecture build_qwen3_5_like(DecoderSpec spec, const FeedForward& feed_forward);

}  // namespace lathe
