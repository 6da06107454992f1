#pragma once

#include <string>
#include <vector>

#include "models/description.h"

namespace lathe {

struct AttentionNames {
  std::vector<std::string> qkv{"q_proj", "k_proj", "v_proj"};  // or one name, for a fused tensor
  std::string output = "o_proj";
};

// 1 / sqrt(head width), the usual scale of the scores.
float attention_scale(const Heads& heads);

// x: [tokens, width]. `angles` is the RoPE table, and absent in a model without RoPE.
Value self_attention(const Scope& s, Value x, Value angles, const AttentionSpec& spec,
                     const AttentionNames& names = {});

}  // namespace lathe
