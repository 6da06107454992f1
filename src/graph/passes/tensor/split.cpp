#include "graph/passes/tensor/split.h"

#include "core/error.h"
#include "graph/passes/tensor/layers.h"
#include "ops/nn/distillation.h"
#include "ops/nn/lstm.h"
#include "ops/nn/prefix_attention.h"
#include "ops/nn/rescale.h"

namespace lathe {
namespace {

Graph split_for(Graph graph, TensorRank rank) {
  for (const Node& node : graph.nodes) {
    if (node.is<LstmOp>()) fail_input("an LSTM would need an exchange for every token");
    if (node.is<PrefixAttentionOp>() || node.is<RescaleOp>())
      fail_input("LLaMA-Adapter does not support it, though LoRA does");
    if (node.is<DistillationOp>()) fail_input("distillation needs the whole vocabulary on each rank");
  }
  graph.tensor = rank;
  split_layers(graph);
  split_vocabulary(graph);
  for (ValueInfo& value : graph.values) {
    if (value.storage != Storage::parameter) continue;
    value.fixed_rows = graph.parameters[value.index].rows;
    value.cols = graph.parameters[value.index].cols;
  }
  return graph;
}

}  // namespace

// A rank's part may be fine where another's is not, and all must refuse alike.
std::string why_not_split(const Graph& whole, int64_t ranks) {
  try {
    for (int64_t rank = 0; ranks > 1 && rank < ranks; ++rank) split_for(whole, {ranks, rank});
  } catch (const InputError& error) {
    return error.what();
  }
  return {};
}

Graph split_tensors(Graph whole, TensorRank rank) {
  if (rank.size == 1) return whole;
  if (whole.tensor.size > 1) fail("split_tensors: the graph is one rank's already");
  const std::string obstacle = why_not_split(whole, rank.size);
  if (obstacle.empty()) return split_for(std::move(whole), rank);
  fail_input("--tensor-parallel {} cannot split this model: {}.", rank.size, obstacle);
}

}  // namespace lathe
