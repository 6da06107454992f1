#include "graph/flops.h"

#include "ops/experts/expert_linear.h"

namespace lathe {
namespace {

// A token takes one multiply-add for each element of such an operand.
bool is_multiplied(OperandRole role) {
  return role != OperandRole::other && role != OperandRole::table && role != OperandRole::dropout_keys;
}

// The share of a node's weights that one token uses.
double active_share(const Op& op) {
  const auto* backward = op.get_if<ExpertLinearBackwardOp>();
  const ExpertLinearOp* experts = backward ? &backward->forward : op.get_if<ExpertLinearOp>();
  return experts ? static_cast<double>(experts->top) / static_cast<double>(experts->all_experts()) : 1;
}

}  // namespace

Flops flops_of(const Graph& graph, const Node& node) {
  int64_t weights = 0;
  bool runs_on_tokens = false;  // an adapter's prompt has a fixed number of rows
  node.each_role([&](Value value, OperandRole role) {
    const ValueInfo& info = graph[value];
    if (is_multiplied(role)) weights += info.fixed_rows * info.cols;
    runs_on_tokens |= info.rows != Rows::fixed;
  });
  const double in_matmuls = runs_on_tokens ? 2 * static_cast<double>(weights) * active_share(node.op) : 0;
  return {.per_token = static_cast<double>(node.op.token_flops()) + in_matmuls,
          .per_squared_length = static_cast<double>(node.op.attention_flops())};
}

Flops flops_of(const Graph& graph) {
  Flops flops;
  for (const Node& node : graph.nodes) {
    if (node.recomputed) continue;
    const Flops own = flops_of(graph, node);
    flops.per_token += own.per_token;
    flops.per_squared_length += own.per_squared_length;
  }
  return flops;
}

}  // namespace lathe
