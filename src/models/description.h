#pragma once

#include <optional>
#include <vector>

#include "graph/builder.h"

// A decoder-only transformer as plain data. A family reads its config into this, the layers build a graph
// from it, and exporters read it, so that nobody has to guess from the graph what the model is.
namespace lathe {

struct AttentionSpec {
  Heads heads;
  float scale = 1;     // of the scores
  int64_t window = 0;  // of sliding-window attention; 0 for full attention
  float dropout = 0;
  std::optional<float> head_norm_epsilon;  // if each query and key head goes through an RMS norm
  LinearStyle qkv, output;
};

struct MlpSpec {
  int64_t width = 0;
  ActivationOp activation;
  LinearStyle up, down;
};

struct LayerSpec {
  NormStyle norm;
  AttentionSpec attention;
  MlpSpec mlp;
  float residual_dropout = 0;
};

struct DecoderSpec {
  int64_t vocabulary = 0, width = 0, context_length = 0;
  std::optional<RopeTableOp> rope;
  bool learned_positions = false;
  float embedding_dropout = 0;
  std::vector<LayerSpec> layers;
  NormStyle final_norm;
  bool tied = false;       // the head is the token embedding
  float init_std = 0.02f;  // of the embeddings and the head
};

}  // namespace lathe
