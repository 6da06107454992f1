#pragma once

#include <string>
#include <vector>

#include "models/description.h"

namespace lathe {

struct AttentionNames {
  std::vector<std::string> qkv{"q_proj", "k_proj", "v_proj"};  // or one name, for a fused tensor
  std::string output = "o_proj";
  std::string query_norm = "q_norm", key_norm = "k_norm";
};

// 1 / sqrt(head width), the usual scale of the scores.
float attention_scale(const Heads& heads);

// The steps between the projections: the norms of the heads and RoPE, and then those with the attention
// itself.
Value norm_and_rotate(const Scope& s, Value qkv, Value angles, const AttentionSpec& spec,
                      const AttentionNames& names = {});
Value attend(const Scope& s, Value qkv, Value angles, const AttentionSpec& spec,
             const AttentionNames& names = {});

// x: [tokens, width]. `angles` is the RoPE table, and absent in a layer without RoPE.
Value self_attention(const Scope& s, Value x, Value angles, const AttentionSpec& spec,
                     const AttentionNames& names = {});

}  // namespace lathe
