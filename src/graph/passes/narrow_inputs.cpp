#include "graph/passes/passes.h"
#include "ops/nn/activation.h"
#include "ops/nn/linear.h"
#include "ops/nn/norm.h"
#include "quant/blocks.h"

namespace lathe {
namespace {

// The operand that a node can write in bf16, whatever it reads.
Value narrowable_output(const Node& node) {
  if (node.is<NormOp>()) return node.get<NormOp>().y;
  return node.is<ActivationOp>() ? node.get<ActivationOp>().y : Value{};
}

// The operand that a node rounds to the compute dtype. A quantized weight's matmul rounds in another way.
Value rounded_input(const Graph& graph, const Node& node) {
  if (node.is<LinearBackwardOp>()) return node.get<LinearBackwardOp>().x;
  if (!node.is<LinearOp>()) return {};
  const auto t = node.get<LinearOp>();
  const ValueInfo& weight = graph[t.weight];
  return weight.storage == Storage::parameter && !has_blocks(graph.parameters[weight.index].held_type())
             ? t.x
             : Value{};
}

}  // namespace

void narrow_matmul_inputs(Graph& graph) {
  std::vector<bool> narrow(graph.values.size());
  for (const Node& node : graph.nodes) {
    const Value input = rounded_input(graph, node), output = narrowable_output(node);
    node.each_operand([&](Value value, Access) {
      if (value != input) narrow[value.id] = value == output;
    });
  }
  narrow[graph.output.id] = false;
  for (size_t id = 0; id < narrow.size(); ++id) {
    if (narrow[id] && !graph.values[id].always_f32) graph.values[id].form = {DType::bf16};
  }
}

}  // namespace lathe
