#include <algorithm>
#include <utility>

#include "graph/passes/passes.h"
#include "graph/passes/tensor/layers.h"
#include "graph/passes/tensor/shares.h"
#include "ops/nn/embedding.h"
#include "ops/nn/scale.h"
#include "ops/parallel/collective.h"
#include "ops/parallel/split_loss.h"

namespace lathe {
namespace {

// The rows of logits that the loss holds at a time. All ranks must come to the same number.
int64_t loss_chunk_rows(int64_t vocabulary, const Program& program, const Backend& backend) {
  // Enough to hide loading the head, and on a GPU also writing its gradient.
  const int64_t wanted = backend.is_host() ? std::clamp<int64_t>((16 << 20) / vocabulary, 96, 516) : 4096;
  return std::clamp<int64_t>(program.options.capacity.scored, 1, wanted);
}

}  // namespace

void split_vocabulary(Graph& g) {
  const int64_t vocabulary = g[g.output].cols;
  const Stripe own = g.own_vocabulary = own_vocabulary(vocabulary, g.tensor);
  const auto keep_rows = [&](Value table) {
    Parameter& parameter = g.parameters[g[table].index];
    if (!parameter.part) parameter = make_part(parameter, TensorPart::Axis::rows, {own});
  };
  keep_rows(g.nodes[g.producer_of(g.output)].get<LinearOp>().weight);
  g[g.output].cols = own.count;

  const Value ids = g.input(Input::ids);
  for (const Node& node : std::exchange(g.nodes, {})) {
    const auto t = node.is<EmbeddingOp>() ? node.get<EmbeddingOp>() : EmbeddingOp::Operands<Value>{};
    if (t.ids != ids || g[t.table].fixed_rows != vocabulary) {
      g.nodes.push_back(node);
      continue;
    }
    keep_rows(t.table);
    const Value rows = g.like(t.y), terms = g.like(t.y);
    g.nodes.push_back(node.with(EmbeddingOp{}, {g.input(Input::own_ids), t.table, rows}));
    g.nodes.push_back(node.with(ScaleOp{}, {rows, g.input(Input::own_id_mask), terms}));
    g.nodes.push_back(node.with(CollectiveOp{}, {.terms = terms, .whole = t.y}));
  }
}

void gather_logits(Graph& g) {
  const Node& last = g.nodes[g.producer_of(g.output)];
  const auto head =
      std::find_if(g.nodes.rbegin(), g.nodes.rend(), [](const Node& node) { return node.is<LinearOp>(); });
  const int64_t vocabulary = g.parameters[g[head->get<LinearOp>().weight].index].whole().rows,
                each = own_vocabulary(vocabulary, {g.tensor.size, 0}).count;
  const Value own = std::exchange(g.output, g.temporary_f32(vocabulary, Rows::scored));
  g.nodes.push_back(
      last.with(CollectiveOp{CollectiveOp::Action::gather_columns},
                {.x = own, .whole = g.temporary_f32(g.tensor.size * each, Rows::scored), .y = g.output}));
}

void split_losses(Program& program, const Backend& backend) {
  Graph& g = program.graph;
  const auto buffer = [&](int64_t rows, int64_t cols, DType type) {
    return g.add(ValueInfo{.rows = Rows::fixed, .cols = cols, .fixed_rows = rows, .form = {type}});
  };
  for (Node& node : g.nodes) {
    if (!node.is<LinearCrossEntropyOp>()) continue;
    const auto t = node.get<LinearCrossEntropyOp>();
    const int64_t rows = loss_chunk_rows(g.parameters[g[t.weight].index].whole().rows, program, backend);
    // An odd multiple of 16 is aligned, and keeps the rows off the same cache sets.
    const int64_t stride = round_up(g.own_vocabulary.count, 32) + 16;
    const DType type = t.dx ? g[t.dx].form.dtype : DType::f32;
    node = node.with(
        SplitLossOp{node.op.as<LinearCrossEntropyOp>(), g.own_vocabulary.first},
        {t, buffer(rows, stride, DType::f32), type == DType::f32 ? Value{} : buffer(rows, stride, type),
         buffer(g.tensor.size * rows, LogitStatsOp::kColumns, DType::f32)});
  }
}

}  // namespace lathe
