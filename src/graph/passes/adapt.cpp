#include "graph/passes/adapt.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/error.h"
#include "ops/nn/linear.h"

namespace lathe {
namespace {

std::vector<Piece> adaptable_pieces(const Graph& graph, const Node& node) {
  if (!node.is<LinearOp>() || node.block < 0) return {};
  return graph.parameters[graph[node.get<LinearOp>().weight].index].pieces;
}

}  // namespace

std::string module_of(const Piece& piece) { return piece.name.substr(0, piece.name.rfind('.')); }

std::vector<std::string> adaptable_modules(const Graph& graph) {
  std::vector<std::string> modules;
  for (const Node& node : graph.nodes) {
    for (const Piece& piece : adaptable_pieces(graph, node)) modules.push_back(module_of(piece));
  }
  return modules;
}

void add_lora(Graph& graph, const LoraPlan& plan) {
  if (adaptable_modules(graph).empty()) {
    fail_input(
        "LoRA adapts the linear layers of a model's blocks, and this model has none. Fine-tune it with "
        "--method full.");
  }
  for (Node& node : graph.nodes) {
    Lora lora;
    Parameter a{.role = Parameter::Role::low_rank, .trained = plan.trained};
    Parameter b = a;
    for (const Piece& piece : adaptable_pieces(graph, node)) {
      const std::optional<float> scale = plan.scale_of(module_of(piece));
      if (!scale) continue;
      lora.slices.push_back({piece.row, piece.rows, b.cols, *scale});
      const std::string name = "base_model.model." + module_of(piece);
      const int64_t rank = plan.rank_of ? plan.rank_of(module_of(piece)) : plan.rank;
      a.pieces.push_back({name + ".lora_A.weight", 0, rank, 0, piece.cols});
      b.pieces.push_back({name + ".lora_B.weight", 0, rank, b.cols, piece.rows, true});
      lora.rank = b.rows = std::max(lora.rank, rank);
      a.cols = piece.cols;
      b.cols += piece.rows;
    }
    if (lora.slices.empty()) continue;
    for (Piece& piece : a.pieces) piece.row = std::exchange(a.rows, a.rows + lora.rank);
    // B starts at zero, so the model starts unchanged.
    a.initial = {Initial::Kind::uniform, 1 / std::sqrt(static_cast<float>(a.cols))};
    lora.dropout = graph.new_dropout(plan.dropout);
    auto t = node.get<LinearOp>();
    t.low = graph.temporary(a.rows);
    t.lora_a = graph.use(graph.add(std::move(a)));
    t.lora_b = graph.use(graph.add(std::move(b)));
    if (lora.dropout) t.row_keys = graph.input(Input::row_keys);
    node = node.with(LinearOp{.lora = lora}, t);
  }
}

void set_lora_dropout(Graph& graph, float rate) {
  for (Node& node : graph.nodes) {
    if (!node.is<LinearOp>() || !node.get<LinearOp>().lora_a) continue;
    LinearOp op = node.op.as<LinearOp>();
    auto t = node.get<LinearOp>();
    op.lora.dropout = graph.new_dropout(rate);
    t.row_keys = op.lora.dropout ? graph.input(Input::row_keys) : Value{};
    node = node.with(op, t);
  }
}

void train_everything(Graph& graph) {
  for (Parameter& parameter : graph.parameters) parameter.trained = true;
}

}  // namespace lathe
