#include <algorithm>
#include <utility>

#include "graph/passes/passes.h"
#include "ops/nn/add.h"
#include "ops/nn/dropout.h"
#include "ops/nn/norm.h"
#include "ops/nn/scale.h"
#include "ops/nn/sigmoid_gate.h"
#include "ops/parallel/collective.h"

namespace lathe {
namespace {

class SequenceSplitter {
 public:
  explicit SequenceSplitter(Graph& graph)
      : g_(graph), own_(graph.values.size()), lacks_whole_(graph.values.size()) {}

  void run() {
    for (Node& node : std::exchange(g_.nodes, {})) {
      if (node.is<CollectiveOp>()) {
        const auto t = node.get<CollectiveOp>();
        node = node.with(CollectiveOp{CollectiveOp::Action::reduce_scatter},
                         {.terms = t.terms, .whole = g_.like(t.whole), .y = write_own(t.whole)});
      } else if (works_by_row(node) &&
                 std::ranges::any_of(node.operands, [&](Value v) { return v && own_[v.id]; })) {
        for (size_t i = 0; i < node.operands.size(); ++i) {
          Value& value = node.operands[i];
          if (!value || g_[value].rows != Rows::tokens) continue;
          value = node.op.operands()[i].access == Access::write ? write_own(value) : read_own(node, value);
        }
      } else {
        node.each_operand([&](Value value, Access) { read_whole(node, value); });
      }
      g_.nodes.push_back(std::move(node));
    }
  }

 private:
  static bool works_by_row(const Node& node) {
    return node.is<AddOp>() || node.is<NormOp>() || node.is<DropoutOp>() || node.is<ScaleOp>() ||
           node.is<SigmoidGateOp>();
  }

  Value own_like(Value value) {
    const ValueInfo info = g_[value];
    return g_.add(ValueInfo{.rows = Rows::own_tokens,
                            .cols = info.cols,
                            .always_f32 = info.always_f32 || info.storage == Storage::input,
                            .form = info.form});
  }

  Value write_own(Value value) {
    lacks_whole_[value.id] = true;
    return own_[value.id] = own_like(value);
  }

  Value read_own(const Node& reader, Value value) {
    if (own_[value.id]) return own_[value.id];
    const Value own = own_like(value);
    g_.nodes.push_back(
        reader.with(CollectiveOp{CollectiveOp::Action::keep_own_rows}, {.x = value, .y = own}));
    return own;
  }

  void read_whole(const Node& reader, Value value) {
    if (!lacks_whole_[value.id]) return;
    lacks_whole_[value.id] = false;
    g_.nodes.push_back(
        reader.with(CollectiveOp{CollectiveOp::Action::gather_rows}, {.x = own_[value.id], .y = value}));
  }

  Graph& g_;
  // By value.
  std::vector<Value> own_;
  std::vector<bool> lacks_whole_;
};

}  // namespace

void split_sequences(Graph& graph) { SequenceSplitter(graph).run(); }

}  // namespace lathe
