#include "graph/flops.h"

namespace lathe {
namespace {

// A token takes one multiply-add for each element of such an operand.
bool is_multiplied(OperandRole role) {
  return role != OperandRole::other && role != OperandRole::table && role != OperandRole::dropout_keys;
}

}  // namespace

Flops flops_of(const Graph& graph) {
  Flops flops;
  for (const Node& node : graph.nodes) {
    if (node.recomputed) continue;
    int64_t weights = 0;
    bool runs_on_tokens = false;  // an adapter's prompt has a fixed number of rows
    node.each_role([&](Value value, OperandRole role) {
      const ValueInfo& info = graph[value];
      if (is_multiplied(role)) weights += info.fixed_rows * info.cols;
      runs_on_tokens |= info.rows != Rows::fixed;
    });
    if (runs_on_tokens) flops.per_token += 2 * static_cast<double>(weights);
    flops.per_token += static_cast<double>(node.op.token_flops());
    flops.per_squared_length += static_cast<double>(node.op.attention_flops());
  }
  return flops;
}

}  // namespace lathe
