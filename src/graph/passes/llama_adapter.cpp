#include "graph/passes/llama_adapter.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/error.h"
#include "graph/passes/adapt.h"
#include "ops/ops.h"

namespace lathe {
namespace {

class AdapterPass {
 public:
  AdapterPass(Graph& graph, const PromptPlan& plan) : g_(graph), plan_(plan) {}

  void run() {
    const std::vector<Node> original = std::exchange(g_.nodes, {});
    int64_t layer = 0;
    for (Node node : original) {
      if (node.is<LinearOp>()) {
        add_linear(node);
      } else if (node.is<AttentionOp>() && layer++ >= plan_.first_layer) {
        add_attention(node);
      } else {
        if (node.is<GatherColumnsOp>()) last_ = {};  // its columns are no longer those that attention reads
        if (plan_.rescales && (node.is<NormOp>() || node.is<HeadNormOp>())) adapt_norm(node);
        g_.nodes.push_back(std::move(node));
      }
    }
  }

 private:
  // A linear op, and the RescaleOp that follows it in version 2.
  struct Projection {
    Node node;
    Value scale, bias;
  };

  Value add(Parameter parameter) {
    parameter.trained = plan_.trained;
    return g_.use(g_.add(std::move(parameter)));
  }

  Value again(Value parameter) { return parameter ? g_.use(g_[parameter].index) : Value{}; }

  // A number for each of a linear op's outputs.
  Value add_vector(const Node& linear, const std::string& ending, float initial) {
    const Parameter& weight = g_.parameters[g_[linear.get<LinearOp>().weight].index];
    Parameter vector{Parameter::Role::vector, 1, weight.rows, {}, {Initial::Kind::constant, initial}};
    // A tied head's weight is named after the embedding.
    for (const Piece& piece : weight.pieces)
      vector.pieces.push_back(
          {(linear.block < 0 ? linear.name : module_of(piece)) + ending, 0, 1, piece.row, piece.rows});
    return add(std::move(vector));
  }

  void project(const Projection& p, Value x, Value y) {
    auto t = p.node.get<LinearOp>();
    t = {.x = x, .weight = again(t.weight), .bias = again(t.bias), .y = p.scale ? g_.like(y) : y};
    g_.nodes.push_back(p.node.with(LinearOp{}, t));
    if (p.scale) g_.nodes.push_back(p.node.with(RescaleOp{}, {t.y, again(p.scale), again(p.bias), y}));
  }

  void add_linear(const Node& node) {
    last_ = {node};
    if (plan_.rescales)
      last_ = {node, add_vector(node, ".adapter_scale", 1), add_vector(node, ".adapter_bias", 0)};
    project(last_, node.get<LinearOp>().x, node.get<LinearOp>().y);
  }

  // The prompt goes through the projection that made the queries, keys and values, with no norm and no RoPE.
  void add_attention(const Node& node) {
    const AttentionOp op = node.op.as<AttentionOp>();
    auto t = node.get<AttentionOp>();
    if (!last_.node.is<LinearOp>() || g_[last_.node.get<LinearOp>().y].cols != op.heads.total_width())
      fail_input("{}: no linear layer makes its keys and values, so it cannot take a prompt.", node.name);
    const Value y = std::exchange(t.y, g_.like(t.y));
    g_.nodes.push_back(node.with(op, t));

    const int64_t width = g_[last_.node.get<LinearOp>().x].cols, heads = op.heads.query;
    const auto rows_of_prompt = [&](int64_t cols) {
      return g_.add(ValueInfo{.rows = Rows::fixed, .cols = cols, .fixed_rows = plan_.length});
    };
    const Value prompt = add({Parameter::Role::low_rank,
                              plan_.length,
                              width,
                              {{node.name + ".adapter_prompt", 0, plan_.length, 0, width}},
                              {Initial::Kind::normal, 1}});
    // The gates start at zero, so the model starts unchanged.
    const Value gate =
        add({Parameter::Role::vector, 1, heads, {{node.name + ".adapter_gate", 0, 1, 0, heads}}});
    const Value x = rows_of_prompt(width), prefix = rows_of_prompt(op.heads.total_width());
    g_.nodes.push_back(node.with(DeriveOp{}, {prompt, x}));
    project(last_, x, prefix);
    g_.nodes.push_back(
        node.with(PrefixAttentionOp{op.heads, 1 / std::sqrt(static_cast<float>(op.heads.width))},
                  {t.qkv, prefix, gate, t.y, y}));
  }

  void adapt_norm(Node& node) {
    for (Value& value : node.operands) {
      if (!value || g_[value].storage != Storage::parameter) continue;
      Parameter& parameter = g_.parameters[g_[value].index];
      if (plan_.trained) {
        parameter.trained = true;
      } else {
        value = add(parameter);
      }
    }
  }

  Graph& g_;
  const PromptPlan plan_;
  Projection last_;
};

}  // namespace

int64_t attention_layers(const Graph& graph) {
  return std::count_if(graph.nodes.begin(), graph.nodes.end(),
                       [](const Node& node) { return node.is<AttentionOp>(); });
}

void add_llama_adapter(Graph& graph, const PromptPlan& plan) {
  if (attention_layers(graph) == 0)
    fail_input(
        "LLaMA-Adapter adds prompts to attention, and this model has none. Fine-tune it with --method full.");
  AdapterPass(graph, plan).run();
}

}  // namespace lathe
