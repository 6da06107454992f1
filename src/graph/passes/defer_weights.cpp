#include <utility>

#include "graph/passes/passes.h"
#include "ops/nn/cross_entropy.h"
#include "ops/nn/scale.h"

namespace lathe {

void defer_weights(Graph& graph) {
  const auto index = static_cast<ptrdiff_t>(graph.producer_of(graph.output));
  const Node head = graph.nodes[index];
  const auto& op = head.op.as<LinearCrossEntropyOp>();
  auto t = head.get<LinearCrossEntropyOp>();
  Node next;
  if (t.d_weight || t.d_logit_scale) {
    // The head's own gradients are sums over the rows, which cannot be weighed afterwards. So it scores
    // first.
    graph.nodes[index] = head.with(op, {.x = t.x,
                                        .weight = graph.use(graph[t.weight].index),
                                        .targets = t.targets,
                                        .losses = t.losses,
                                        .logit_scale = t.logit_scale,
                                        .logit_bias = t.logit_bias});
    t.losses = graph.like(t.losses);
    next = head.with(op, t);
  } else {
    // Each row of dx is linear in that row's weight. The loss scale goes in first, to keep fp16 from
    // underflow.
    const Value weighted = std::exchange(t.dx, graph.like(t.x));
    t.scale = graph.input(Input::unweighted_scale);
    graph.nodes[index] = head.with(op, t);
    next = head.with(ScaleOp{}, {t.dx, graph.input(Input::weights), weighted});
  }
  graph.nodes.insert(graph.nodes.begin() + index + 1, std::move(next));
}

}  // namespace lathe
