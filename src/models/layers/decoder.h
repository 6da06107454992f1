#pragma once

#include <functional>
#include <string>

#include "models/architecture.h"
#include "models/description.h"

// What decoder-only transformers share around their blocks.
namespace lathe {

struct DecoderNames {
  std::string base_prefix = "model";  // of every tensor but the head's
  std::string token_embedding = "embed_tokens", position_embedding = "embed_positions";
  std::string blocks = "layers", final_norm = "norm";
};

// A family's block, which is called for each layer in turn. s.block is the layer's index, and `angles` its
// RoPE table, if it has one.
using Block = std::function<Value(const Scope& s, Value x, Value angles, const LayerSpec& layer)>;

// x + dropout(update)
Value residual(const Scope& s, Value x, Value update, float dropout_rate);

// GPT-2's initialization of the layers that write to the residual stream. Each block adds to it twice, and
// smaller weights keep its variance from growing with depth.
float residual_init_std(float init_std, int64_t layers);

// The embeddings, a block for each layer, the final norm and the head.
Architecture build_decoder(DecoderSpec spec, const Block& block, const DecoderNames& names = {});

}  // namespace lathe
