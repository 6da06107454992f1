#include <utility>

#include "core/error.h"
#include "graph/passes/passes.h"
#include "ops/ops.h"

namespace lathe {
namespace {

// One rule() for each op that a model can hold. A rule's operands are what forward saves for it.
class Differentiator {
 public:
  explicit Differentiator(Graph& graph)
      : g_(graph),
        varies_(graph.values.size()),
        waiting_(graph.nodes.size()),
        gradients_(graph.values.size()) {}

  void run() {
    for (size_t i = 0; i < g_.nodes.size(); ++i) {
      g_.nodes[i].each_operand([&](Value value, Access access) {
        if (access != Access::write) waiting_[i] = waiting_[i] || varies(value);
      });
      g_.nodes[i].each_operand([&](Value value, Access access) {
        if (access == Access::write) varies_[value.id] = waiting_[i];
      });
    }
    for (size_t i = g_.nodes.size(); i-- > 0;) visit(i);
    std::move(backward_.begin(), backward_.end(), std::back_inserter(g_.nodes));
  }

 private:
  template <class Kind>
  using Values = OperandsOf<Kind, Value>;

  void visit(size_t index) {
    if (!waiting_[index]) return;
    waiting_[index] = false;
    Node* const outer = std::exchange(node_, &g_.nodes[index]);
    dispatch([&]<class Kind>(const Kind& op) { this->rule(op, node_->get<Kind>()); }, Op(node_->op));
    node_ = outer;
  }

  // Whether the value depends on a trained parameter.
  bool varies(Value value) const { return value && (varies_[value.id] || g_.is_trained(value)); }
  Value d(Value value) const { return value ? gradients_[value.id] : Value{}; }
  Value again(Value parameter) { return parameter ? g_.use(g_[parameter].index) : Value{}; }

  template <class Kind>
  void emit(const Kind& op, const Values<Kind>& operands) {
    backward_.push_back(node_->with(op, operands));
    backward_.back().backward = true;
  }

  void contribute(Value value, Value gradient) {
    if (!varies(value)) return;
    if (const Value earlier = d(value)) {
      const Value total = g_.like(value);
      emit(AddOp{}, {earlier, gradient, total});
      gradient = total;
    }
    gradients_[value.id] = gradient;
  }

  // Emits an op whose operands, given the new gradient of `x`, are make(dx).
  template <class Kind, class Make>
  Value flow_to(Value x, const Kind& op, Make make) {
    const Value dx = g_.like(x);
    emit(op, make(dx));
    contribute(x, dx);
    return dx;
  }

  template <class Kind>
  void rule(const Kind&, const Values<Kind>&) {
    fail("differentiate: {} at {} has no backward", Kind::kName, node_->name);
  }

  // The running total of the losses is only reported.
  void rule(const SumOp&, const Values<SumOp>&) {}

  void rule(const LinearCrossEntropyOp& op, Values<LinearCrossEntropyOp> t) {
    t.d_logit_scale = g_.gradient_of(t.logit_scale);
    t.d_logit_bias = g_.gradient_of(t.logit_bias);
    fused_loss_rule(op, t);
  }
  void rule(const DistillationOp& op, const Values<DistillationOp>& t) { fused_loss_rule(op, t); }

  // A head that is fused with its loss makes its gradients in the forward pass.
  template <class Kind>
  void fused_loss_rule(const Kind& op, Values<Kind> t) {
    t.backward_weight = again(t.weight);
    t.scale = g_.input(Input::loss_scale);
    t.dx = g_.like(t.x);
    t.d_weight = g_.gradient_of(t.weight);
    *node_ = node_->with(op, t);
    contribute(t.x, t.dx);
  }

  void rule(const EmbeddingOp&, const Values<EmbeddingOp>& t) {
    if (g_.is_trained(t.table)) return emit(EmbeddingBackwardOp{}, {t.ids, d(t.y), g_.gradient_of(t.table)});
    flow_to(t.table, ScatterRowsOp{}, [&](Value dx) { return Values<ScatterRowsOp>{t.ids, d(t.y), dx}; });
  }

  void rule(const AddOp&, const Values<AddOp>& t) {
    contribute(t.a, d(t.y));
    contribute(t.b, d(t.y));
  }

  void rule(const DropoutOp& op, const Values<DropoutOp>& t) {
    flow_to(t.x, op, [&](Value dx) { return Values<DropoutOp>{d(t.y), t.row_keys, dx}; });
  }

  void rule(const ScaleOp& op, const Values<ScaleOp>& t) {
    flow_to(t.x, op, [&](Value dx) { return Values<ScaleOp>{d(t.y), t.scalar, dx}; });
  }

  void rule(const QueryScaleOp& op, const Values<QueryScaleOp>& t) {
    flow_to(t.qkv, op, [&](Value dx) { return Values<QueryScaleOp>{d(t.y), t.positions, dx}; });
  }

  void rule(const SigmoidGateOp&, const Values<SigmoidGateOp>& t) {
    const Value d_gate = g_.like(t.gate);
    flow_to(t.x, SigmoidGateBackwardOp{}, [&](Value dx) {
      return Values<SigmoidGateBackwardOp>{t.x, t.gate, d(t.y), dx, d_gate};
    });
    contribute(t.gate, d_gate);
  }

  // Adds to the gradient so far, so that many slices of one value cost no more than their own columns.
  void rule(const GatherColumnsOp& op, const Values<GatherColumnsOp>& t) {
    for (const Value x : {t.a, t.b}) {
      if (!varies(x)) continue;
      const Value dx = g_.like(x);
      emit(op.reversed(x == t.b), {.a = d(t.y), .base = d(x), .y = dx});
      gradients_[x.id] = dx;
    }
    contribute(t.base, d(t.y));
  }

  void rule(const NormOp& op, const Values<NormOp>& t) {
    const Value gradient = flow_to(t.x, NormBackwardOp{op}, [&](Value dx) {
      return Values<NormBackwardOp>{
          t.sum ? t.sum : t.x,   t.weight, d(t.y), d(t.sum), dx, g_.gradient_of(t.weight),
          g_.gradient_of(t.bias)};
    });
    contribute(t.residual, gradient);
  }

  void rule(const HeadNormOp& op, const Values<HeadNormOp>& t) {
    flow_to(t.qkv, HeadNormBackwardOp{op}, [&](Value dx) {
      return Values<HeadNormBackwardOp>{t.qkv,
                                        t.query_weight,
                                        t.key_weight,
                                        d(t.y),
                                        dx,
                                        g_.gradient_of(t.query_weight),
                                        g_.gradient_of(t.key_weight)};
    });
  }

  void rule(const RopeOp& op, const Values<RopeOp>& t) {
    flow_to(t.qkv, RopeOp{op.heads, !op.inverse}, [&](Value dx) {
      return Values<RopeOp>{d(t.y), t.table, dx};
    });
  }

  void rule(const AttentionOp& op, const Values<AttentionOp>& t) {
    if (g_.is_trained(t.sinks))
      emit(SinksBackwardOp{}, {t.sinks, t.y, t.logsumexp, d(t.y), g_.gradient_of(t.sinks)});
    flow_to(t.qkv, AttentionBackwardOp{op}, [&](Value dx) {
      return Values<AttentionBackwardOp>{t.qkv,       t.offsets, t.row_keys, t.y,
                                         t.logsumexp, d(t.y),    dx,         t.prompts};
    });
  }

  // The causal attention goes first, so that the queries' gradient can be added to in place.
  void rule(const PrefixAttentionOp& op, const Values<PrefixAttentionOp>& t) {
    contribute(t.attended, d(t.y));
    size_t attention = node_ - g_.nodes.data();
    while (!g_.nodes[attention].is<AttentionOp>()) --attention;
    visit(attention);
    const Value earlier = d(t.qkv), d_qkv = earlier ? g_.like(earlier) : Value{};
    flow_to(t.prefix, PrefixAttentionBackwardOp{op}, [&](Value d_prefix) {
      return Values<PrefixAttentionBackwardOp>{t.qkv,   t.prefix, t.gate,   d(t.y),
                                               earlier, d_qkv,    d_prefix, g_.gradient_of(t.gate)};
    });
    gradients_[t.qkv.id] = d_qkv;
  }

  void rule(const RescaleOp&, const Values<RescaleOp>& t) {
    flow_to(t.x, RescaleBackwardOp{}, [&](Value dx) {
      return Values<RescaleBackwardOp>{
          t.x, t.scale, t.bias, d(t.y), dx, g_.gradient_of(t.scale), g_.gradient_of(t.bias)};
    });
  }

  void rule(const DeriveOp&, const Values<DeriveOp>& t) {
    emit(AccumulateOp{}, {d(t.copy), g_.gradient_of(t.weight)});
  }

  void rule(const CausalConvOp& op, const Values<CausalConvOp>& t) {
    flow_to(t.x, CausalConvBackwardOp{op}, [&](Value dx) {
      return Values<CausalConvBackwardOp>{
          t.x, t.offsets, t.weight, t.bias, d(t.y), dx, g_.gradient_of(t.weight), g_.gradient_of(t.bias)};
    });
  }

  void rule(const LstmOp& op, Values<LstmOp> t) {
    const int64_t gates = g_[t.weight_hh].fixed_rows;
    t.gates = g_.temporary_f32(gates);
    t.cells = g_.temporary_f32(gates / 4);
    *node_ = node_->with(op, t);
    const Value dx = varies(t.x) ? g_.like(t.x) : Value{};
    emit(LstmBackwardOp{op}, {.x = g_.is_trained(t.weight_ih) ? t.x : Value{},
                              .offsets = t.offsets,
                              .weight_ih = dx ? again(t.weight_ih) : Value{},
                              .weight_hh = again(t.weight_hh),
                              .weight_hr = again(t.weight_hr),
                              .y = t.y,
                              .gates = t.gates,
                              .cells = t.cells,
                              .dy = d(t.y),
                              .dx = dx,
                              .d_weight_ih = g_.gradient_of(t.weight_ih),
                              .d_weight_hh = g_.gradient_of(t.weight_hh),
                              .d_weight_hr = g_.gradient_of(t.weight_hr),
                              .d_bias_ih = g_.gradient_of(t.bias_ih),
                              .d_bias_hh = g_.gradient_of(t.bias_hh)});
    contribute(t.x, dx);
  }

  void rule(const DeltaRuleOp& op, Values<DeltaRuleOp> t) {
    t.outputs = g_.temporary_f32(op.heads.values_width());
    t.deltas = g_.like(t.outputs);
    *node_ = node_->with(op, t);
    const Value d_qkv = g_.like(t.qkv), d_gates = g_.like(t.gates);
    emit(DeltaRuleBackwardOp{op},
         {t.qkv, t.gates, t.a_log, t.dt_bias, t.norm_weight, t.offsets, t.outputs, t.deltas, d(t.y), d_qkv,
          d_gates, g_.gradient_of(t.a_log), g_.gradient_of(t.dt_bias), g_.gradient_of(t.norm_weight)});
    contribute(t.qkv, d_qkv);
    contribute(t.gates, d_gates);
  }

  void rule(const ActivationOp& op, const Values<ActivationOp>& t) {
    flow_to(t.x, ActivationBackwardOp{op}, [&](Value dx) {
      return Values<ActivationBackwardOp>{t.x, d(t.y), dx};
    });
  }

  void rule(const LinearOp& op, const Values<LinearOp>& t) {
    const bool trains_lora = g_.is_trained(t.lora_a);
    const Value dx = varies(t.x) ? g_.like(t.x) : Value{};
    emit(LinearBackwardOp{op}, {.x = trains_lora || g_.is_trained(t.weight) ? t.x : Value{},
                                .weight = dx ? again(t.weight) : Value{},
                                .lora_a = t.lora_a,
                                .lora_b = t.lora_b,
                                .row_keys = t.row_keys,
                                .low = t.low,
                                .dy = d(t.y),
                                .dx = dx,
                                .d_weight = g_.gradient_of(t.weight),
                                .d_bias = g_.gradient_of(t.bias),
                                .d_lora_a = g_.gradient_of(t.lora_a),
                                .d_lora_b = g_.gradient_of(t.lora_b)});
    contribute(t.x, dx);
  }

  void rule(const CollectiveOp& op, const Values<CollectiveOp>& t) {
    using enum CollectiveOp::Action;
    const bool scatters = op.action == gather_rows;
    const CollectiveOp backward{scatters                      ? reduce_scatter
                                : op.action == reduce_scatter ? gather_rows
                                                              : pad_own_rows};
    flow_to(t.x ? t.x : t.terms, backward, [&](Value dx) {
      return scatters ? Values<CollectiveOp>{.terms = d(t.y), .whole = g_.like(t.y), .y = dx}
                      : Values<CollectiveOp>{.x = d(t.y), .y = dx};
    });
  }

  // The routers take the balance loss's gradient straight from here.
  void rule(const BalanceLossOp&, const Values<BalanceLossOp>& t) { d_probabilities_ = t.d_probabilities; }
  void rule(const ExpertLoadOp&, const Values<ExpertLoadOp>&) {}

  void rule(const RouteOp& op, const Values<RouteOp>& t) {
    flow_to(t.logits, RouteBackwardOp{op}, [&](Value dx) {
      return Values<RouteBackwardOp>{t.logits,   t.gates,          t.choices, t.logsumexp,
                                     d(t.gates), d_probabilities_, dx};
    });
  }

  void rule(const ExpertLinearOp& op, const Values<ExpertLinearOp>& t) {
    const Value d_gates = varies(t.gates) ? g_.like(t.gates) : Value{};
    const Value dx = d_gates || varies(t.x) ? g_.like(t.x) : Value{};
    const bool reads_x = d_gates || g_.is_trained(t.lora_a) || g_.is_trained(t.weight);
    emit(ExpertLinearBackwardOp{op}, {.x = reads_x ? t.x : Value{},
                                      .gates = t.gates,
                                      .routes = t.routes,
                                      .weight = dx ? again(t.weight) : Value{},
                                      .bias = t.bias,
                                      .lora_a = t.lora_a,
                                      .lora_b = t.lora_b,
                                      .low = t.low,
                                      .dy = d(t.y),
                                      .dx = dx,
                                      .d_gates = d_gates,
                                      .d_weight = g_.gradient_of(t.weight),
                                      .d_bias = g_.gradient_of(t.bias),
                                      .d_lora_a = g_.gradient_of(t.lora_a),
                                      .d_lora_b = g_.gradient_of(t.lora_b)});
    contribute(t.x, dx);
    contribute(t.gates, d_gates);
  }

  void rule(const ClampedSwigluOp& op, const Values<ClampedSwigluOp>& t) {
    flow_to(t.x, ClampedSwigluBackwardOp{op}, [&](Value dx) {
      return Values<ClampedSwigluBackwardOp>{t.x, d(t.y), dx};
    });
  }

  // In a forward pass this op is dx = dy * weight, with a frozen dy. See token_rows.h.
  void rule(const LinearBackwardOp& op, const Values<LinearBackwardOp>& t) {
    if (varies(t.dy)) fail("differentiate: {} at {} has no backward for dy", op.kName, node_->name);
    emit(op, {.x = d(t.dx), .dy = t.dy, .d_weight = g_.gradient_of(t.weight)});
  }

  Graph& g_;
  std::vector<bool> varies_;
  std::vector<bool> waiting_;  // the nodes on a path to a trained parameter, until they are visited
  std::vector<Value> gradients_;
  std::vector<Node> backward_;
  Node* node_ = nullptr;
  Value d_probabilities_;
};

}  // namespace

void differentiate(Graph& graph) { Differentiator(graph).run(); }

}  // namespace lathe
