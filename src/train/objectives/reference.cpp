#include "train/objectives/reference.h"

#include <algorithm>
#include <map>

#include "graph/passes/quantize.h"
#include "ops/experts/expert_linear.h"
#include "ops/nn/linear.h"

namespace lathe {
namespace {

void remove_new_lora(Graph& graph, const NamedTensors& tensors) {
  const auto is_new = [&](Value b) {
    return b && !tensors.contains(graph.parameters[graph[b].index].name());
  };
  for (Node& node : graph.nodes) {
    if (node.is<LinearOp>() && is_new(node.get<LinearOp>().lora_b)) {
      LinearOp op = node.op.as<LinearOp>();
      auto t = node.get<LinearOp>();
      op.lora = {};
      t.lora_a = t.lora_b = t.row_keys = t.low = Value{};
      node = node.with(op, t);
    } else if (node.is<ExpertLinearOp>() && is_new(node.get<ExpertLinearOp>().lora_b)) {
      auto t = node.get<ExpertLinearOp>();
      t.lora_a = t.lora_b = t.low = Value{};
      node = node.with(node.op.as<ExpertLinearOp>(), t);
    }
  }
}

// It stays in its stored type only if that holds the very values that the master copy starts from.
Parameter frozen_copy(Parameter parameter, const NamedTensors& tensors) {
  const auto is_exact = [&](const Piece& piece) {
    const auto found = tensors.find(piece.name);
    return found != tensors.end() && found->second.dtype == parameter.stored;
  };
  if (!std::ranges::all_of(parameter.pieces, is_exact)) parameter.stored = DType::f32;
  parameter.trained = false;
  dequantize(parameter);
  return parameter;
}

}  // namespace

Graph reference_graph(const Model& model) {
  Graph graph = model.graph();
  remove_new_lora(graph, model.tensors);
  std::map<int32_t, int32_t> copies;
  for (const Node& node : graph.nodes) {
    node.each_operand([&](Value value, Access) {
      if (graph[value].storage != Storage::parameter || !graph.is_trained(value)) return;
      const int32_t index = graph[value].index;
      if (!copies.contains(index))
        copies[index] = graph.add(frozen_copy(graph.parameters[index], model.tensors));
      graph[value].index = copies[index];
    });
  }
  return graph;
}

}  // namespace lathe
