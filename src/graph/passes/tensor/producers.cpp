#include "graph/passes/tensor/producers.h"

#include "graph/passes/tensor/shares.h"
#include "ops/ops.h"

namespace lathe {

bool is_block_linear(const Graph& graph, const Node& node) {
  return node.is<LinearOp>() && node.block >= 0 &&
         graph.parameters[graph[node.get<LinearOp>().weight].index].role == Parameter::Role::linear;
}

Producers::Producers(const Graph& graph) : graph_(graph), nodes_(graph.values.size()) {
  for (const Node& node : graph.nodes) {
    node.each_operand([&](Value value, Access access) {
      if (access == Access::write) nodes_[value.id] = &node;
    });
  }
}

bool Producers::is_separable(Value value) const {
  const Node* node = of(value);
  return node && (is_block_linear(graph_, *node) || node->is<GatherColumnsOp>() || node->is<RopeOp>() ||
                  node->is<HeadNormOp>() || node->is<QueryScaleOp>());
}

Stripes Producers::own_input(Value x, const Parameter& weight) const {
  const Node* node = of(x);
  if (!node) return {};
  const TensorRank rank = graph_.tensor;
  if (const auto* op = node->op.get_if<AttentionOp>())
    return scaled({OwnHeads(op->heads, rank).query}, op->heads.width);
  if (const auto* op = node->op.get_if<DeltaRuleOp>())
    return scaled({own_key_heads(op->heads, rank)}, op->heads.group() * op->heads.value_width);
  if (node->is<SigmoidGateOp>()) return own_input(node->get<SigmoidGateOp>().x, weight);
  if (node->is<CausalConvOp>() || (node->is<ActivationOp>() && is_separable(node->get<ActivationOp>().x)))
    return {own_columns(weight, rank)};
  return {};
}

}  // namespace lathe
