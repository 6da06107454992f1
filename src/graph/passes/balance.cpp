#include <utility>

#include "graph/passes/passes.h"
#include "ops/experts/route.h"

namespace lathe {

void add_balance_loss(Graph& graph) {
  const auto fixed = [&](int64_t rows, int64_t cols, Storage storage = Storage::temporary) {
    return graph.add(ValueInfo{
        .storage = storage, .rows = Rows::fixed, .cols = cols, .fixed_rows = rows, .always_f32 = true});
  };
  Value load;
  BalanceLossOp loss;
  for (const Node& node : std::exchange(graph.nodes, {})) {
    graph.nodes.push_back(node);
    const auto* route = node.op.get_if<RouteOp>();
    if (!route || route->balance_weight == 0) continue;
    const auto t = node.get<RouteOp>();
    const Value earlier = std::exchange(load, fixed(2, graph[t.logits].cols));
    graph.nodes.push_back(node.with(ExpertLoadOp{}, {t.logits, t.logsumexp, t.routes.bounds, earlier, load}));
    loss = {route->top, route->balance_weight};
  }
  if (!load) return;
  const Value total = fixed(1, 1, Storage::loss_sum);
  graph[total].index = static_cast<int32_t>(Loss::balance);
  graph.nodes.push_back(Node{.name = "balance", .stage = graph.pipeline.stages - 1}.with(
      loss, {load, graph.input(Input::balance_scale), total, fixed(1, graph[load].cols)}));
}

}  // namespace lathe
