#pragma once

#include <optional>
#include <vector>

#include "graph/builder.h"
#include "ops/experts/clamped_swiglu.h"
#include "ops/nn/delta_rule.h"
#include "ops/nn/scale.h"

// A decoder-only transformer as plain data. A family reads its config into this, the layers build a graph
// from it, and exporters read it, so that nobody has to guess from the graph what the model is.
namespace lathe {

// Which of the model's RoPE tables a layer uses.
enum class RopeChoice : uint8_t { global, local, none };

struct AttentionSpec {
  Heads heads;
  float scale = 1;     // of the scores
  int64_t window = 0;  // of sliding-window attention; 0 for full attention
  float dropout = 0;
  std::optional<float> head_norm_epsilon;  // if each query and key head goes through an RMS norm
  LinearStyle qkv, output;
  NormWeight head_norm_weight = NormWeight::plain;
  bool norms_across_heads = false, norms_values = false;  // see HeadNormStyle
  RopeChoice rope = RopeChoice::global;
  std::optional<QueryScaleOp> query_scale = {};
  bool keys_are_values = false;  // there is no v_proj: the values start from the keys' projection
  int32_t kv_layer = -1;  // if set, it has no keys and values of its own, and reads those of that layer
  bool sinks = false;     // each head has a learned score that takes a share of its softmax
};

struct DeltaNetSpec {
  DeltaHeads heads;
  int64_t taps = 0;   // of the convolution
  float epsilon = 0;  // of the gated RMS norm
  LinearStyle input, output;
};

struct MlpSpec {
  int64_t width = 0;
  ActivationOp activation;
  LinearStyle up, down;
};

// A mixture of experts. Each token goes through `top` of them.
struct ExpertsSpec {
  int64_t count = 0, top = 0;
  MlpSpec mlp;               // of each. The router has a bias if they do
  bool renormalise = true;   // a token's gates sum to 1
  float balance_weight = 0;  // of the balance loss in training
  bool has_shared_expert = false;
  std::optional<ClampedSwigluOp> clamped = {};  // in place of the MLP's activation
  std::string router = "gate";                  // its module
};

// LFM2's gated convolution. It has a bias if `input` has.
struct ShortConvSpec {
  int64_t taps = 0;
  LinearStyle input, output;
};

struct LayerSpec {
  NormStyle norm;
  AttentionSpec attention;
  MlpSpec mlp;
  float residual_dropout = 0;
  float residual_scale = 1;                      // of what each sublayer adds
  bool parallel_residual = false;                // the MLP reads the block's input, as the attention does
  std::optional<DeltaNetSpec> delta_net = {};    // in place of the attention
  std::optional<ExpertsSpec> experts = {};       // in place of `mlp`, or beside it if that is a shared expert
  std::optional<ShortConvSpec> short_conv = {};  // in place of the attention
};

struct DecoderSpec {
  int64_t vocabulary = 0, width = 0, context_length = 0;
  std::optional<RopeTableOp> rope;
  bool learned_positions = false;
  float embedding_dropout = 0;
  std::vector<LayerSpec> layers;
  NormStyle final_norm;
  bool tied = false;                           // the head is the token embedding
  float init_std = 0.02f;                      // of the embeddings and the head
  std::optional<RopeTableOp> local_rope = {};  // where sliding layers have a table of their own
  float embedding_scale = 1, logit_scale = 1;
  float logit_cap = 0;                                    // if set, logits z become cap * tanh(z / cap)
  int64_t per_layer_width = 0, per_layer_vocabulary = 0;  // of Gemma 4's embeddings for each layer
};

}  // namespace lathe
