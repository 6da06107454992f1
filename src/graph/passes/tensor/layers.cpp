#include "graph/passes/tensor/layers.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "graph/passes/tensor/producers.h"
#include "graph/passes/tensor/shares.h"
#include "ops/ops.h"

namespace lathe {
namespace {

// Goes backwards through the graph. A linear layer after attention or an activation is row-parallel: it reads
// only this rank's columns of its input. Each op passes that on to its own inputs, until it reaches a linear
// layer, which is then column-parallel. So the pass needs to know no family.
class LayerSplitter {
 public:
  explicit LayerSplitter(Graph& graph)
      : g_(graph), producers_(graph), columns_(graph.values.size()), fates_(graph.nodes.size()) {}

  void run() {
    for (size_t i = g_.nodes.size(); i-- > 0;) {
      Node& node = g_.nodes[i];
      fates_[i] = dispatch([&]<class Kind>(const Kind& op) { return this->rule(node, op, node.get<Kind>()); },
                           Op(node.op));
    }
    for (const auto& [value, stripes] : exact_) {
      if (columns_[value.id] != stripes) refuse(*producers_.of(value));
    }
    size_t index = 0;
    for (Node& node : std::exchange(g_.nodes, {})) append(std::move(node), fates_[index++]);
    for (size_t id = 0; id < columns_.size(); ++id) {
      if (!columns_[id].empty()) g_.values[id].cols = held_below(columns_[id], g_.values[id].cols);
    }
  }

 private:
  template <class Kind>
  using Values = OperandsOf<Kind, Value>;
  using Axis = TensorPart::Axis;
  enum class Fate : uint8_t { replicated, split, summed };

  [[noreturn]] static void refuse(const Node& node) {
    fail_input("the {} of {} needs all of a row", node.op.name(), node.name);
  }

  bool is_split(Value value) const { return value && !columns_[value.id].empty(); }
  Stripes held(Value value) const {
    return is_split(value) ? columns_[value.id] : Stripes{{0, value ? g_[value].cols : 0}};
  }

  // The reader takes exactly these columns.
  void need(Value value, const Stripes& stripes) {
    exact_.emplace_back(value, united(stripes, {}));
    columns_[value.id] = united(columns_[value.id], stripes);
  }

  void keep_part(Value value, Axis axis, const Stripes& stripes) {
    if (value) split_parameter(g_.parameters[g_[value].index], axis, stripes);
  }

  Heads heads_in(Value qkv, const Heads& heads) const {
    const auto count = [&](int64_t end) { return held_below(columns_[qkv.id], end) / heads.width; };
    const int64_t query = count(heads.query_width());
    return {query, count(heads.value_column(0)) - query, heads.width};
  }

  // For an op whose result has the columns of its input.
  template <class Change>
  Fate pass_on(Value x, Value y, Change change) {
    if (!is_split(y)) return Fate::replicated;
    need(x, columns_[y.id]);
    change();
    return Fate::split;
  }

  template <class Kind>
  Fate rule(Node&, const Kind&, const Values<Kind>&) {
    return Fate::replicated;
  }

  Fate rule(Node& node, LinearOp op, Values<LinearOp> t) {
    if (!is_block_linear(g_, node)) return Fate::replicated;
    if (is_split(t.y)) {
      const Stripes& own = columns_[t.y.id];
      Stripes of_b;
      for (LoraSlice& slice : op.lora.slices) {
        of_b = united(std::move(of_b),
                      shifted(clipped(own, slice.column, slice.width), slice.b_column - slice.column));
        const int64_t column = held_below(own, slice.column);
        slice = {column, held_below(own, slice.column + slice.width) - column,
                 held_below(of_b, slice.b_column), slice.scale};
      }
      keep_part(t.weight, Axis::rows, own);
      keep_part(t.bias, Axis::cols, own);
      keep_part(t.lora_b, Axis::cols, of_b);
      node.op = op;
      return Fate::split;
    }
    const Stripes own = producers_.own_input(t.x, g_.parameters[g_[t.weight].index]);
    if (own.empty()) return Fate::replicated;
    need(t.x, own);
    keep_part(t.weight, Axis::cols, own);
    keep_part(t.lora_a, Axis::cols, own);
    op.lora.dropout.first_column = static_cast<uint32_t>(own.front().first);
    if (g_.tensor.rank > 0) t.bias = {};  // the sum must hold it once
    node = node.with(op, t);
    return Fate::summed;
  }

  Fate rule(Node& node, AttentionOp op, const Values<AttentionOp>& t) {
    if (!is_split(t.y)) return Fate::replicated;
    const Heads heads = op.heads;
    const OwnHeads own(heads, g_.tensor);
    const Stripes keys_and_values = repeated(shifted({own.key_value}, heads.query), 2, heads.key_value);
    need(t.qkv, scaled(united({own.query}, keys_and_values), heads.width));
    keep_part(t.sinks, Axis::cols, {own.query});
    columns_[t.logsumexp.id] = {own.query};
    op.heads = {own.query.count, own.key_value.count, heads.width};
    op.dropout.first_part = static_cast<uint32_t>(own.query.first);
    node.op = op;
    return Fate::split;
  }

  Fate rule(Node& node, RopeOp op, const Values<RopeOp>& t) {
    return pass_on(t.qkv, t.y, [&] {
      op.heads = heads_in(t.y, op.heads);
      node.op = op;
    });
  }

  Fate rule(Node& node, HeadNormOp op, const Values<HeadNormOp>& t) {
    return pass_on(t.qkv, t.y, [&] {
      if (g_[t.query_weight].cols != op.heads.width)
        fail_input("it normalises the queries and keys across all heads, as OLMo 3 does");
      op.heads = heads_in(t.y, op.heads);
      node.op = op;
    });
  }

  Fate rule(Node& node, QueryScaleOp op, const Values<QueryScaleOp>& t) {
    return pass_on(t.qkv, t.y, [&] {
      op.columns = held_below(columns_[t.y.id], op.columns);
      node.op = op;
    });
  }

  Fate rule(Node& node, const NormOp& op, const Values<NormOp>& t) {
    return pass_on(t.x, t.y, [&] {
      const int64_t width = op.width_in(g_[t.x].cols);
      for (const Stripe& stripe : columns_[t.y.id]) {
        if (stripe.first % width != 0 || stripe.count % width != 0) refuse(node);
      }
    });
  }

  Fate rule(Node& node, const SigmoidGateOp&, const Values<SigmoidGateOp>& t) {
    return pass_on(t.x, t.y, [&] {
      if (g_[t.gate].cols != g_[t.x].cols) refuse(node);
      need(t.gate, columns_[t.y.id]);
    });
  }

  Fate rule(Node&, const ActivationOp& op, const Values<ActivationOp>& t) {
    if (!is_split(t.y)) return Fate::replicated;
    need(t.x, repeated(columns_[t.y.id], op.gated ? 2 : 1, g_[t.y].cols));
    return Fate::split;
  }

  // It can pick its columns out of any that are there, so its moves are set once all readers are known.
  Fate rule(Node&, const GatherColumnsOp& op, const Values<GatherColumnsOp>& t) {
    if (!is_split(t.y)) return Fate::replicated;
    for (const Value x : {t.a, t.b}) {
      if (x && producers_.is_separable(x))
        columns_[x.id] = united(columns_[x.id], columns_read(op, x == t.b, columns_[t.y.id]));
    }
    return Fate::split;
  }

  Fate rule(Node& node, CausalConvOp op, const Values<CausalConvOp>& t) {
    if (!is_split(t.y)) return Fate::replicated;
    const Stripes& own = columns_[t.y.id];
    need(t.x, repeated(own, op.gated ? 3 : 1, op.channels));
    keep_part(t.weight, Axis::cols, scaled(own, op.taps));
    keep_part(t.bias, Axis::cols, own);
    op.channels = held_below(own, op.channels);
    node.op = op;
    return Fate::split;
  }

  Fate rule(Node& node, DeltaRuleOp op, const Values<DeltaRuleOp>& t) {
    if (!is_split(t.y)) return Fate::replicated;
    const DeltaHeads heads = op.heads;
    const Stripes keys{own_key_heads(op.heads, g_.tensor)}, values = scaled(keys, heads.group()),
                                                            outputs = scaled(values, heads.value_width);
    need(t.qkv, united(repeated(scaled(keys, heads.key_width), 2, heads.keys_width()),
                       shifted(outputs, heads.value_column(0))));
    need(t.gates, united(outputs, repeated(shifted(values, heads.b_column(0)), 2, heads.value)));
    keep_part(t.a_log, Axis::cols, values);
    keep_part(t.dt_bias, Axis::cols, values);
    op.heads.key = keys.front().count;
    op.heads.value = values.front().count;
    node.op = op;
    return Fate::split;
  }

  // Every rank routes all tokens, so each takes a share of the balance loss's gradient.
  Fate rule(Node& node, RouteOp op, const Values<RouteOp>&) {
    op.balance_weight /= static_cast<float>(g_.tensor.size);
    node.op = op;
    return Fate::replicated;
  }

  Fate rule(Node& node, ExpertLinearOp op, const Values<ExpertLinearOp>& t) {
    if (is_split(t.y)) refuse(node);
    const Stripe own = own_share(op.experts, g_.tensor, "experts");
    const int64_t rank = t.low ? g_[t.low].cols : 0;
    keep_part(t.weight, Axis::rows, scaled({own}, g_[t.y].cols));
    keep_part(t.bias, Axis::cols, scaled({own}, g_[t.y].cols));
    keep_part(t.lora_a, Axis::rows, scaled({own}, rank));
    keep_part(t.lora_b, Axis::rows, repeated({own}, rank, op.experts));
    op.first_expert = own.first;
    op.other_experts = op.experts - own.count;
    op.experts = own.count;
    node.op = op;
    return t.gates ? Fate::summed : Fate::split;
  }

  void append(Node node, Fate fate) {
    node.each_operand([&](Value value, Access) {
      if (fate == Fate::replicated && is_split(value)) refuse(node);
    });
    if (fate == Fate::split && node.is<GatherColumnsOp>()) {
      const auto t = node.get<GatherColumnsOp>();
      node.op = gather_among(node.op.as<GatherColumnsOp>(), held(t.a), held(t.b), held(t.y));
    }
    if (fate != Fate::summed) return g_.nodes.push_back(std::move(node));
    const Value sum = node.is<LinearOp>() ? node.get<LinearOp>().y : node.get<ExpertLinearOp>().y,
                terms = g_.like(sum);
    std::ranges::replace(node.operands, sum, terms);
    g_.nodes.push_back(node);
    g_.nodes.push_back(node.with(CollectiveOp{}, {.terms = terms, .whole = sum}));
  }

  Graph& g_;
  const Producers producers_;
  std::vector<Stripes> columns_;  // by value; empty if the rank has all
  std::vector<std::pair<Value, Stripes>> exact_;
  std::vector<Fate> fates_;  // by node
};

}  // namespace

void split_layers(Graph& graph) { LayerSplitter(graph).run(); }

}  // namespace lathe
