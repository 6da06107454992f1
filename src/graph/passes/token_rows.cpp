#include "graph/passes/token_rows.h"

#include <utility>

#include "ops/nn/add.h"
#include "ops/nn/embedding.h"
#include "ops/nn/linear.h"
#include "quant/blocks.h"

namespace lathe {

int64_t train_token_rows(Graph& g, int32_t table, int64_t count, const TokenRowNames& names) {
  // The new columns are whole blocks, so quantizing them does not coarsen their neighbours.
  const int64_t width = g.parameters[table].cols, extra = round_up(count, kBlockWidth), wide = width + extra;
  g.parameters[table].cols = wide;
  g.parameters[table].pieces = {{names.table, 0, g.parameters[table].rows, 0, wide}};
  const auto constant = [&](const std::string& name, int64_t cols) {
    return g.add(Parameter{.role = Parameter::Role::low_rank,
                           .rows = wide,
                           .cols = cols,
                           .pieces = {{name, 0, wide, 0, cols}},
                           .stored = g.parameters[table].stored});
  };
  const int32_t own_part = constant(names.own_part, width), new_part = constant(names.new_part, extra);
  const int32_t rows = g.add(Parameter{.role = Parameter::Role::low_rank,
                                       .rows = extra,
                                       .cols = width,
                                       .pieces = {{names.rows, 0, count, 0, width}},
                                       .trained = true});
  const auto is_table = [&](Value value) {
    return g[value].storage == Storage::parameter && g[value].index == table;
  };

  for (const Node& node : std::exchange(g.nodes, {})) {
    const auto times_transposed = [&](Value x, int32_t matrix) {
      const Value y = g.temporary(g.parameters[matrix].rows, g[x].rows);
      g.nodes.push_back(node.with(LinearOp{}, {.x = x, .weight = g.use(matrix), .y = y}));
      return y;
    };
    // A linear layer's backward is the op that multiplies by a weight as it is.
    const auto times = [&](Value x, int32_t matrix) {
      const Value y = g.temporary(g.parameters[matrix].cols, g[x].rows);
      g.nodes.push_back(node.with(LinearBackwardOp{}, {.weight = g.use(matrix), .dy = x, .dx = y}));
      return y;
    };
    if (node.is<EmbeddingOp>() && is_table(node.get<EmbeddingOp>().table)) {
      const auto t = node.get<EmbeddingOp>();
      const Value looked_up = g.temporary(wide);
      g.nodes.push_back(node.with(EmbeddingOp{}, {t.ids, g.use(table), looked_up}));
      const Value frozen = times(looked_up, own_part), learnt = times(times(looked_up, new_part), rows);
      g.nodes.push_back(node.with(AddOp{}, {frozen, learnt, t.y}));
    } else if (node.is<LinearOp>() && is_table(node.get<LinearOp>().weight)) {
      const auto t = node.get<LinearOp>();
      const Value frozen = times_transposed(t.x, own_part),
                  learnt = times_transposed(times_transposed(t.x, rows), new_part), x = g.like(frozen);
      g.nodes.push_back(node.with(AddOp{}, {frozen, learnt, x}));
      g.nodes.push_back(node.with(LinearOp{}, {.x = x, .weight = g.use(table), .y = t.y}));
    } else {
      g.nodes.push_back(node);
    }
  }
  return extra;
}

}  // namespace lathe
