#include "graph/passes/adapt.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/error.h"
#include "ops/experts/expert_linear.h"
#include "ops/nn/linear.h"

namespace lathe {
namespace {

std::vector<Piece> adaptable_pieces(const Graph& graph, const Node& node) {
  if (node.is<ExpertLinearOp>())
    return graph.parameters[graph[node.get<ExpertLinearOp>().weight].index].pieces;
  if (!node.is<LinearOp>() || node.block < 0) return {};
  return graph.parameters[graph[node.get<LinearOp>().weight].index].pieces;
}

// A starts uniform. B starts at zero, so the model starts unchanged.
Initial initial_of_a(int64_t inputs) {
  return {Initial::Kind::uniform, 1 / std::sqrt(static_cast<float>(inputs))};
}

// Each expert has its own A and B.
void add_expert_lora(Graph& graph, Node& node, const LoraPlan& plan) {
  const Piece stack = adaptable_pieces(graph, node).front();
  const std::optional<float> scale = plan.scale_of(stack.name);
  if (!scale) return;
  ExpertLinearOp op = node.op.as<ExpertLinearOp>();
  op.lora_scale = *scale;
  const int64_t rank = plan.rank_of ? plan.rank_of(stack.name) : plan.rank, rows = op.experts * rank;
  const auto add = [&](const char* ending, int64_t cols, bool transposed, Initial initial) {
    const Piece whole{lora_stem(plan, stack.name) + ending, 0, rows, 0, cols, transposed};
    return graph.use(
        graph.add(Parameter{Parameter::Role::low_rank, rows, cols, {whole}, initial, plan.trained}));
  };
  auto t = node.get<ExpertLinearOp>();
  t.low = graph.routed_temporary(rank, op.top);
  t.lora_a = add(".lora_A.weight", stack.cols, false, initial_of_a(stack.cols));
  t.lora_b = add(".lora_B.weight", stack.rows / op.experts, true, {});
  node = node.with(op, t);
}

}  // namespace

std::string module_of(const Piece& piece) { return piece.name.substr(0, piece.name.rfind('.')); }

std::string lora_module_of(const Piece& piece) { return piece.experts > 0 ? piece.name : module_of(piece); }

// PEFT wraps the experts' module once for each adapted stack, with gate_up_proj innermost.
std::string lora_stem(const LoraPlan& plan, const std::string& module) {
  const std::string prefix = "base_model.model.", parent = module_of({module});
  if (!parent.ends_with(".experts")) return prefix + module;
  const bool is_inner = module.ends_with(".gate_up_proj") && plan.scale_of(parent + ".down_proj");
  return prefix + parent + (is_inner ? ".base_layer" : "");
}

std::vector<std::string> adapted_modules(const Graph& graph) {
  std::vector<std::string> modules;
  for (const Node& node : graph.nodes) {
    for (const Piece& piece : adaptable_pieces(graph, node)) {
      const auto starts_it = [&](const LoraSlice& slice) { return slice.column == piece.row; };
      if (node.is<LinearOp>() ? std::ranges::any_of(node.op.as<LinearOp>().lora.slices, starts_it)
                              : static_cast<bool>(node.get<ExpertLinearOp>().lora_a))
        modules.push_back(lora_module_of(piece));
    }
  }
  return modules;
}

std::vector<std::string> adaptable_modules(const Graph& graph) {
  std::vector<std::string> modules;
  for (const Node& node : graph.nodes) {
    for (const Piece& piece : adaptable_pieces(graph, node)) modules.push_back(lora_module_of(piece));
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
    if (node.is<ExpertLinearOp>()) {
      add_expert_lora(graph, node, plan);
      continue;
    }
    Lora lora;
    Parameter a{.role = Parameter::Role::low_rank, .trained = plan.trained};
    Parameter b = a;
    for (const Piece& piece : adaptable_pieces(graph, node)) {
      const std::optional<float> scale = plan.scale_of(module_of(piece));
      if (!scale) continue;
      lora.slices.push_back({piece.row, piece.rows, b.cols, *scale});
      const std::string name = lora_stem(plan, module_of(piece));
      const int64_t rank = plan.rank_of ? plan.rank_of(module_of(piece)) : plan.rank;
      a.pieces.push_back({name + ".lora_A.weight", 0, rank, 0, piece.cols});
      b.pieces.push_back({name + ".lora_B.weight", 0, rank, b.cols, piece.rows, true});
      lora.rank = b.rows = std::max(lora.rank, rank);
      a.cols = piece.cols;
      b.cols += piece.rows;
    }
    if (lora.slices.empty()) continue;
    for (Piece& piece : a.pieces) piece.row = std::exchange(a.rows, a.rows + lora.rank);
    a.initial = initial_of_a(a.cols);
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
