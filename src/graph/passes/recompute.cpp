#include "graph/passes/passes.h"

#include "ops/experts/clamped_swiglu.h"
#include "ops/nn/activation.h"
#include "ops/nn/add.h"
#include "ops/nn/norm.h"
#include "ops/parallel/collective.h"

namespace lathe {
namespace {

// Activation checkpointing. Puts copies of forward nodes just before the backward nodes that need their
// results.
class Recomputer {
 public:
  Recomputer(Graph& graph, Recompute level)
      : g_(graph),
        level_(level),
        original_(std::move(graph.nodes)),
        producers_(graph.values.size()),
        copies_(graph.values.size()),
        is_activated_(graph.values.size()) {}

  void run() {
    g_.nodes.clear();
    for (const Node& node : original_) {
      if (node.backward) {
        append(node);
        continue;
      }
      node.each_operand([&](Value value, Access access) {
        if (access == Access::write)
          producers_[value.id] = &node;
        else if (node.is<ActivationOp>() || node.is<ClampedSwigluOp>())
          is_activated_[value.id] = true;
      });
      g_.nodes.push_back(node);
    }
  }

 private:
  int32_t block_of(Value value) const { return producers_[value.id] ? producers_[value.id]->block : -1; }

  bool is_kept(Value value, int32_t user_block) const {
    const Node* producer = producers_[value.id];
    if (block_of(value) < 0 || block_of(value) != user_block) return true;
    // Gathered rows are as large as all the ranks' own together, so they are gathered again at every level.
    const auto* collective = producer->op.get_if<CollectiveOp>();
    if (collective && collective->action == CollectiveOp::Action::gather_rows) return false;
    if (level_ == Recompute::none) return true;
    const bool is_sum = producer->is<NormOp>() && producer->get<NormOp>().sum == value;
    if (level_ == Recompute::mlp && is_activated_[value.id]) return false;
    if (level_ != Recompute::blocks) return is_sum || !producer->op.is_cheap();
    // The sum that opens a block is one tensor to keep; its two terms would be two.
    return is_sum && block_of(producer->get<NormOp>().residual) != user_block;
  }

  // The part of a forward node that yields `value`.
  static Node recipe(const Node& producer, Value value) {
    if (!producer.is<NormOp>() || !producer.get<NormOp>().sum) return producer;
    const auto t = producer.get<NormOp>();
    if (value == t.sum) return producer.with(AddOp{}, {t.residual, t.x, t.sum});
    return producer.with(producer.op.as<NormOp>(),
                         {.x = t.sum, .weight = t.weight, .bias = t.bias, .y = t.y});
  }

  void append(Node node) {
    for (size_t i = 0; i < node.operands.size(); ++i) {
      Value& value = node.operands[i];
      if (!value) continue;
      if (node.op.operands()[i].access == Access::write) {
        const Value forward = value;
        if (producers_[forward.id]) value = copies_[forward.id] = g_.like(forward);
      } else if (!is_kept(value, node.block)) {
        if (!copies_[value.id]) append(recipe(*producers_[value.id], value));
        value = copies_[value.id];
      }
    }
    node.recomputed = !node.backward;
    node.backward = true;
    g_.nodes.push_back(std::move(node));
  }

  Graph& g_;
  const Recompute level_;
  const std::vector<Node> original_;
  std::vector<const Node*> producers_;  // of forward values
  std::vector<Value> copies_;
  std::vector<bool> is_activated_;  // read by an activation function
};

}  // namespace

void recompute(Graph& graph, Recompute level) {
  if (level != Recompute::none || graph.tensor.size > 1) Recomputer(graph, level).run();
}

}  // namespace lathe
