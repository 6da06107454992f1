#include <algorithm>
#include <utility>

#include "core/error.h"
#include "graph/passes/pipeline/stages.h"

namespace lathe {
namespace {

// Such a node, like the table of rotary angles, is repeated on each stage that needs it.
bool reads_only_inputs(const Graph& graph, const Node& node) {
  bool only = true;
  node.each_operand([&](Value value, Access access) {
    only = only && (access == Access::write || graph[value].storage == Storage::input);
  });
  return only && !node.backward;
}

class StageCutter {
 public:
  explicit StageCutter(Graph& graph)
      : g_(graph), stage_(graph.pipeline.stage), whole_(std::move(graph.nodes)), uses_(graph.values.size()) {}

  void run() {
    for (const Node& node : whole_) note_uses(node);
    g_.nodes.clear();
    for (const bool backward : {false, true}) {
      // The forward pass enters at the boundary below this stage, and the backward pass at the one above.
      add_crossings({.sends = false, .backward = backward}, backward ? stage_ + 1 : stage_);
      for (const Node& node : whole_) {
        if (node.backward == backward && is_kept(node)) g_.nodes.push_back(node);
      }
      add_crossings({.sends = true, .backward = backward}, backward ? stage_ : stage_ + 1);
    }
    if (!g_.pipeline.is_last()) g_.output = {};
    for (Parameter& parameter : g_.parameters) {
      if (parameter.placement == Placement::elsewhere) parameter.trained = false;
    }
  }

 private:
  // The stages that touch a temporary, with the one that writes it.
  struct Uses {
    const Node* writer = nullptr;
    int32_t first = 0, last = 0;
    bool is_read_here = false;
  };

  void note_uses(const Node& node) {
    node.each_operand([&](Value value, Access access) {
      if (g_[value].storage != Storage::temporary) return;
      Uses& uses = uses_[value.id];
      if (access == Access::write) {
        uses = {&node, node.stage, node.stage};
      } else {
        uses = {uses.writer, std::min(uses.first, node.stage), std::max(uses.last, node.stage),
                uses.is_read_here || node.stage == stage_};
      }
    });
  }

  bool is_kept(const Node& node) const {
    if (!reads_only_inputs(g_, node)) return node.stage == stage_;
    bool is_needed = false;
    node.each_operand([&](Value value, Access) { is_needed = is_needed || uses_[value.id].is_read_here; });
    return is_needed;
  }

  // Of the values that cross between stages `above - 1` and `above`. Both list them in the same order.
  void add_crossings(BoundaryOp op, int32_t above) {
    for (int32_t id = 0; id < std::ssize(uses_); ++id) {
      const Uses& uses = uses_[id];
      if (!uses.writer || uses.first >= above || uses.last < above || reads_only_inputs(g_, *uses.writer))
        continue;
      if ((uses.writer->stage >= above) != op.backward) continue;
      if (uses.writer->backward && !op.backward)
        fail("pipeline: a later stage reads a gradient of {}", uses.writer->name);
      const Node place{.name = uses.writer->name, .backward = op.backward, .stage = stage_};
      g_.nodes.push_back(place.with(op, {op.sends ? Value{id} : Value{}, op.sends ? Value{} : Value{id}}));
    }
  }

  Graph& g_;
  const int32_t stage_;
  const std::vector<Node> whole_;
  std::vector<Uses> uses_;  // by value
};

}  // namespace

void cut_stage(Graph& graph) {
  if (graph.pipeline.stages > 1) StageCutter(graph).run();
}

size_t backward_start(const Graph& stage) {
  for (size_t i = stage.nodes.size(); i-- > 0;) {
    const auto* op = stage.nodes[i].op.get_if<BoundaryOp>();
    if (op && op->sends && !op->backward) return i + 1;
  }
  return stage.nodes.size();
}

int64_t bytes_in_message(const ValueInfo& value, const RowCounts& counts) {
  return round_up(value.row_count(counts) * value.cols * size_of(value.form.dtype), 256);
}

int64_t message_bytes(const Graph& stage, BoundaryOp message, const RowCounts& counts) {
  int64_t bytes = 0;
  for (const Node& node : stage.nodes) {
    const auto* op = node.op.get_if<BoundaryOp>();
    if (op && op->sends == message.sends && op->backward == message.backward)
      node.each_operand([&](Value value, Access) { bytes += bytes_in_message(stage[value], counts); });
  }
  return bytes;
}

}  // namespace lathe
