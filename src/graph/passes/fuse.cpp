#include "graph/passes/passes.h"

namespace lathe {

void fuse(Graph& graph) {
  std::vector<Node> fused;
  fused.reserve(graph.nodes.size());
  for (Node& node : graph.nodes) {
    if (node.is<NormOp>() && !fused.empty() && fused.back().is<AddOp>()) {
      const auto add = fused.back().get<AddOp>();
      const auto norm = node.get<NormOp>();
      if (norm.x == add.y) {
        fused.back() =
            node.with(std::get<NormOp>(node.op), {add.b, add.a, norm.weight, norm.bias, add.y, norm.y});
        continue;
      }
    }
    fused.push_back(std::move(node));
  }
  graph.nodes = std::move(fused);
}

}  // namespace lathe
