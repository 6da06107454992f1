#pragma once

#include <optional>
#include <string>
#include <vector>

#include "graph/builder.h"
#include "models/architecture.h"

// The one graph of every decoder-only transformer. A family only reads its config into these parts.
namespace lathe {

// A family's tensor names.
struct TransformerNames {
  const char *base_prefix, *token_embedding, *position_embedding, *blocks, *final_norm;
  const char *attention_norm, *attention, *qkv, *attention_output;  // without qkv: q_proj, k_proj and v_proj
  const char *mlp_norm, *up, *down;
};

constexpr TransformerNames kLlamaNames{.base_prefix = "model",
                                       .token_embedding = "embed_tokens",
                                       .position_embedding = "embed_positions",
                                       .blocks = "layers",
                                       .final_norm = "norm",
                                       .attention_norm = "input_layernorm",
                                       .attention = "self_attn",
                                       .qkv = nullptr,
                                       .attention_output = "o_proj",
                                       .mlp_norm = "post_attention_layernorm",
                                       .up = "up_proj",
                                       .down = "down_proj"};

struct TransformerParts {
  TransformerNames names = kLlamaNames;
  int64_t vocabulary = 0, width = 0, mlp_width = 0, layers = 0, context_length = 0;
  Heads heads;
  std::optional<RopeTableOp> rope;
  bool learned_positions = false;
  NormStyle norm;
  ActivationOp activation;
  bool qkv_bias = false, output_bias = false, mlp_bias = false;
  bool head_norm = false, tied = false, stored_transposed = false;
  std::vector<int64_t> windows;  // by layer, if any has one
  bool scale_scores = true, scale_by_layer = false;
  float embedding_dropout = 0, attention_dropout = 0, residual_dropout = 0;
  float init_std = 0.02f;          // of the initial weights
  bool scale_output_init = false;  // those that write to the residual stream start smaller
};

Architecture build_transformer(const TransformerParts& parts);

// Holds what matters only in training and has no key in a LLaMA's config. Other tools pass over it.
constexpr const char* kTrainingKey = "lathe_training_v1";
// A mix of parts that transformers has no model for.
constexpr const char* kCustomType = "lathe_transformer";
constexpr int64_t kCustomVersion = 1;

Architecture read_custom(const Config& config);

// The settings that the LLaMA family and mixes spell alike: sizes, heads, dropouts and initial weights.
// A usual value of 0 means as many key heads as query heads, or heads that fill the width.
TransformerParts read_shared_parts(const Config& config, int64_t usual_kv_heads, int64_t usual_head_width);
// Refuses heads that cannot be rotated.
void check_rotary_heads(const Config& config, const Heads& heads);

}  // namespace lathe
