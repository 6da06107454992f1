#include <numeric>

#include "graph/passes/passes.h"
#include "ops/nn/cross_entropy.h"
#include "ops/nn/distillation.h"
#include "ops/nn/linear.h"
#include "ops/nn/rescale.h"
#include "ops/nn/scale.h"
#include "ops/parameters/sum.h"

namespace lathe {
namespace {

// The head's matmul and the loss become one op, so the logits never exist in full.
void end_in_losses(Graph& graph, float temperature) {
  size_t index = graph.producer_of(graph.output);
  RescaleOp::Operands<Value> rescale;
  if (graph.nodes[index].is<RescaleOp>()) {
    rescale = graph.nodes[index].get<RescaleOp>();
    graph.nodes.erase(graph.nodes.begin() + static_cast<ptrdiff_t>(index));
    index = graph.producer_of(rescale.x);
  }
  const Node head = graph.nodes[index];
  const auto t = head.get<LinearOp>();
  graph.output = graph.temporary_f32(1, Rows::scored);
  const LinearCrossEntropyOp op{.logit_cap = graph.logit_cap, .temperature = temperature};
  graph.nodes[index] = head.with(op, {.x = t.x,
                                      .weight = t.weight,
                                      .targets = graph.input(Input::targets),
                                      .losses = graph.output,
                                      .logit_scale = rescale.scale,
                                      .logit_bias = rescale.bias});
}

void sum_losses(Graph& graph) {
  const Node head = graph.nodes[graph.producer_of(graph.output)];
  const Value total =
      graph.add(ValueInfo{.storage = Storage::loss_sum, .rows = Rows::fixed, .cols = 1, .fixed_rows = 1});
  graph.nodes.push_back(head.with(SumOp{}, {graph.output, total}));
}

void cap_logits(Graph& graph) {
  if (graph.logit_cap == 0) return;
  const Value logits = graph.output;
  graph.output = graph.like(logits);
  graph.nodes.push_back(
      graph.nodes[graph.producer_of(logits)].with(SoftCapOp{graph.logit_cap}, {logits, graph.output}));
}

}  // namespace

void remove_dropout(Graph& graph) {
  std::vector<int32_t> stand_in(graph.values.size());
  std::iota(stand_in.begin(), stand_in.end(), 0);
  for (Node& node : graph.nodes) {
    for (Value& value : node.operands) {
      if (value) value.id = stand_in[value.id];
    }
    if (node.is<DropoutOp>()) stand_in[node.get<DropoutOp>().y.id] = node.get<DropoutOp>().x.id;
    node.op.disable_dropout();
    for (size_t i = 0; i < node.operands.size(); ++i) {
      if (node.op.operands()[i].role == OperandRole::dropout_keys) node.operands[i] = {};
    }
  }
  std::erase_if(graph.nodes, [](const Node& node) { return node.is<DropoutOp>(); });
}

void specialise(Graph& graph, Purpose purpose, float temperature) {
  if (purpose != Purpose::train) remove_dropout(graph);
  if (purpose == Purpose::decode) return cap_logits(graph);
  if (!graph.nodes[graph.producer_of(graph.output)].is<DistillationOp>()) end_in_losses(graph, temperature);
  sum_losses(graph);
}

}  // namespace lathe
