#include "graph/passes/passes.h"

#include "ops/nn/add.h"
#include "ops/nn/norm.h"

namespace lathe {

void fuse(Graph& graph) {
  std::vector<Node> fused;
  fused.reserve(graph.nodes.size());
  for (Node& node : graph.nodes) {
    if (node.is<NormOp>() && !fused.empty() && fused.back().is<AddOp>() && fused.back().stage == node.stage) {
      const auto add = fused.back().get<AddOp>();
      const auto norm = node.get<NormOp>();
      if (norm.x == add.y) {
        fused.back() = node.with(node.op.as<NormOp>(), {add.b, add.a, norm.weight, norm.bias, add.y, norm.y});
        continue;
      }
    }
    fused.push_back(std::move(node));
  }
  graph.nodes = std::move(fused);
}

}  // namespace lathe
