#include <numeric>

#include "graph/passes/passes.h"
#include "ops/nn/attention.h"
#include "ops/nn/cross_entropy.h"
#include "ops/nn/linear.h"
#include "ops/nn/lstm.h"
#include "ops/nn/rescale.h"
#include "ops/parameters/sum.h"

namespace lathe {
namespace {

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

// Attention keeps each position's keys and values, and an LSTM its states.
void keep_history_in_cache(Graph& graph) {
  int32_t layer = 0;
  const auto new_cache = [&](int64_t position_width, bool always_f32) {
    return graph.add(ValueInfo{.storage = Storage::cache,
                               .rows = Rows::fixed,
                               .cols = position_width * kPageTokens,
                               .index = layer++,
                               .always_f32 = always_f32});
  };
  for (Node& node : graph.nodes) {
    if (node.is<AttentionOp>()) {
      const AttentionOp op = node.op.as<AttentionOp>();
      const auto t = node.get<AttentionOp>();
      const Value cache = new_cache(2 * op.heads.key_value_width(), false);
      node = node.with(CachedAttentionOp{op},
                       {t.qkv, t.offsets, graph.input(Input::positions), graph.input(Input::page_offsets),
                        graph.input(Input::pages), cache, t.y});
    } else if (node.is<LstmOp>()) {
      auto t = node.get<LstmOp>();
      t.cache = new_cache(graph[t.y].cols + graph[t.weight_hh].fixed_rows / 4, true);
      t.positions = graph.input(Input::positions);
      t.page_offsets = graph.input(Input::page_offsets);
      t.pages = graph.input(Input::pages);
      node = node.with(node.op.as<LstmOp>(), t);
    }
  }
}

// The head's matmul and the loss become one op, so the logits never exist in full.
void end_in_losses(Graph& graph) {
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
  graph.nodes[index] = head.with(LinearCrossEntropyOp{}, {.x = t.x,
                                                          .weight = t.weight,
                                                          .targets = graph.input(Input::targets),
                                                          .losses = graph.output,
                                                          .logit_scale = rescale.scale,
                                                          .logit_bias = rescale.bias});
  const Value total =
      graph.add(ValueInfo{.storage = Storage::loss_sum, .rows = Rows::fixed, .cols = 1, .fixed_rows = 1});
  graph.nodes.push_back(head.with(SumOp{}, {graph.output, total}));
}

}  // namespace

void specialise(Graph& graph, Purpose purpose) {
  if (purpose != Purpose::train) remove_dropout(graph);
  if (purpose == Purpose::decode) {
    keep_history_in_cache(graph);
  } else {
    end_in_losses(graph);
  }
}

}  // namespace lathe
