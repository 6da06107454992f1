#include <map>

#include "checkpoints/program/serialized_graph.h"
#include "core/error.h"
#include "core/json.h"
#include "graph/passes/adapt.h"
#include "ops/ops.h"

namespace lathe {
namespace {

Json heads_entry(const Heads& heads) {
  return {{"query", heads.query}, {"key_value", heads.key_value}, {"width", heads.width}};
}

const char* activation_name(Activation function) {
  switch (function) {
    case Activation::silu: return "silu";
    case Activation::gelu_tanh: return "gelu_new";
    case Activation::gelu: return "gelu";
    case Activation::relu: break;
  }
  return "relu";
}

// One entry() for each op that a model can hold.
class GraphWriter {
 public:
  explicit GraphWriter(const Graph& graph) : g_(graph) {}

  Json run() {
    Json instructions = Json::array();
    // One instruction stands for the two nodes that pick the scored rows and multiply them by the head.
    const Node& head = g_.nodes[g_.producer_of(g_.output)];
    const Node& scored = g_.nodes[g_.producer_of(head.get<LinearOp>().x)];
    for (const Node& node : g_.nodes) {
      if (&node == &head || &node == &scored) continue;
      Json line{{"op", name_of(node.op)}, {"scope", node.name}};
      if (node.block >= 0) line["block"] = node.block;
      line.update(
          dispatch([&]<class Kind>(const Kind& op) { return this->entry(op, node.get<Kind>()); }, node.op));
      node.each_operand([&](Value value, Access access) {
        if (access == Access::write) numbers_[value.id] = instructions.size();
      });
      instructions.push_back(std::move(line));
    }
    instructions.push_back({{"op", "logits"},
                            {"scope", head.name},
                            {"x", number(scored.get<EmbeddingOp>().table)},
                            {"table", table_entry(head.get<LinearOp>().weight)}});
    return instructions;
  }

 private:
  template <class Kind>
  using Values = OperandsOf<Kind, Value>;

  size_t number(Value value) const { return numbers_.at(value.id); }
  const Parameter& parameter(Value value) const { return g_.parameters[g_[value].index]; }
  std::string module(Value value) const { return module_of(parameter(value).pieces.front()); }
  Json table_entry(Value value) const {
    return {{"module", module(value)}, {"rows", parameter(value).rows}, {"width", parameter(value).cols}};
  }

  template <class Kind>
  Json entry(const Kind&, const Values<Kind>&) const {
    fail("a program file cannot hold the op {}", Kind::kName);
  }
  Json entry(const EmbeddingOp&, const Values<EmbeddingOp>& t) const {
    return {{"of", static_cast<Input>(g_[t.ids].index) == Input::ids ? "ids" : "positions"},
            {"table", table_entry(t.table)}};
  }
  Json entry(const AddOp&, const Values<AddOp>& t) const { return {{"a", number(t.a)}, {"b", number(t.b)}}; }
  Json entry(const DropoutOp& op, const Values<DropoutOp>& t) const {
    return {{"x", number(t.x)}, {"rate", op.dropout.rate}};
  }
  Json entry(const NormOp& op, const Values<NormOp>& t) const {
    return {
        {"x", number(t.x)}, {"kind", op.kind == NormKind::rms ? "rms" : "layer"}, {"epsilon", op.epsilon}};
  }
  Json entry(const HeadNormOp& op, const Values<HeadNormOp>& t) const {
    return {{"x", number(t.qkv)},
            {"key_module", module(t.key_weight)},
            {"heads", heads_entry(op.heads)},
            {"epsilon", op.epsilon}};
  }
  Json entry(const RopeTableOp& op, const Values<RopeTableOp>&) const {
    return {{"frequencies", op.frequencies}, {"scale", op.scale}};
  }
  Json entry(const RopeOp& op, const Values<RopeOp>& t) const {
    return {{"x", number(t.qkv)}, {"angles", number(t.table)}, {"heads", heads_entry(op.heads)}};
  }
  Json entry(const AttentionOp& op, const Values<AttentionOp>& t) const {
    return {{"x", number(t.qkv)},
            {"heads", heads_entry(op.heads)},
            {"scale", op.scale},
            {"window", op.window},
            {"dropout", op.dropout.rate}};
  }
  Json entry(const ActivationOp& op, const Values<ActivationOp>& t) const {
    return {{"x", number(t.x)}, {"function", activation_name(op.function)}, {"gated", op.gated}};
  }
  Json entry(const LinearOp&, const Values<LinearOp>& t) const {
    const std::vector<Piece>& pieces = parameter(t.weight).pieces;
    Json slices = Json::array();
    for (const Piece& piece : pieces) slices.push_back({{"module", module_of(piece)}, {"width", piece.rows}});
    return {{"x", number(t.x)},
            {"slices", slices},
            {"bias", static_cast<bool>(t.bias)},
            {"transposed", pieces.front().transposed}};
  }
  Json entry(const LstmOp&, const Values<LstmOp>& t) const {
    return {{"x", number(t.x)},
            {"module", module(t.weight_hh)},
            {"hidden", parameter(t.weight_hh).rows / 4},
            {"projection", t.weight_hr ? parameter(t.weight_hr).rows : 0},
            {"bias", static_cast<bool>(t.bias_ih)}};
  }

  const Graph& g_;
  std::map<int32_t, size_t> numbers_;  // of the instruction that gives each value
};

}  // namespace

Json serialize_graph(const Architecture& architecture) { return GraphWriter(architecture.graph).run(); }

}  // namespace lathe
