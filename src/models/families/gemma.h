#pragma once

#include "models/families/llama.h"

// What Gemma 3 and Gemma 4 share.
namespace lathe {

// Everything but RoPE, the windows and the scale of the scores.
DecoderSpec read_gemma_spec(const Config& config, NormWeight norm_weight);

// A block with a norm before and after each sublayer. `self_attend` takes its scope and the normalised input.
Value gemma_block(const Scope& s, Value x, const LayerSpec& layer,
                  const std::function<Value(const Scope&, Value)>& self_attend);

}  // namespace lathe
