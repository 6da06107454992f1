#pragma once

#include <vector>

#include "backends/backend.h"
#include "graph/graph.h"
#include "graph/sharding.h"

namespace lathe {

enum class Purpose : uint8_t {
  train,   // losses, and gradients added to the store's
  score,   // losses
  decode,  // logits, over a KV cache
};

// What backward computes again rather than keeps.
enum class Recompute : uint8_t {
  none,
  cheap,   // the outputs of norms and activations
  mlp,     // those, and the projections that lead into the activations
  blocks,  // everything but each block's input
};

struct CompileOptions {
  Purpose purpose = Purpose::score;
  DType compute_dtype = DType::f32;
  RowCounts capacity;
  Limits limits;
  Recompute recompute = Recompute::none;
  bool pack_weights = true;  // else matmuls read plain weights: slower, but no second copy is kept
  Sharding sharding;
  // A batch may hold a prompt once for several continuations. compile() clears it if the model cannot do
  // that.
  bool shares_prompts = false;
  // In training, the weights of the losses may still change after the forward pass. See Executor::run().
  bool weighs_tokens = false;
  float temperature = 1;    // divides the logits of the losses
  bool int8_cache = false;  // in decoding, keys and values are cached in int8
};

// A flat list of instructions, with a place for everything they touch. It runs at any size up to its
// capacity.
struct Program {
  Graph graph;
  CompileOptions options;
  std::vector<int64_t> offsets;     // in the arena, by value, for temporaries
  std::vector<int64_t> workspaces;  // in the arena, by instruction
  int64_t arena_bytes = 0;
  // A stage of a pipeline has several micro-batches in flight. What each keeps for its backward pass lies in
  // a slot of its own, and `offsets` are those of the first slot. The two messages to and from other stages
  // follow the slots.
  int64_t slots = 0, slot_offset = 0, slot_bytes = 0, message_bytes = 0;
};

// False if the model has recurrent layers, or if `longest` positions would change its rotary frequencies.
bool can_share_prompts(const Graph& model, int64_t longest);

Program compile(Graph model, const CompileOptions& options, const Backend& backend);

}  // namespace lathe
