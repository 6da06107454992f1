#include <algorithm>

#include "graph/passes/passes.h"
#include "ops/nn/attention.h"
#include "ops/nn/rope.h"

namespace lathe {

bool can_share_prompts(const Graph& model, int64_t longest) {
  const auto is_offsets = [&](Value value) {
    return value && model[value].storage == Storage::input &&
           static_cast<Input>(model[value].index) == Input::offsets;
  };
  return std::none_of(model.nodes.begin(), model.nodes.end(), [&](const Node& node) {
    // Under LongRoPE, a prompt's keys depend on the length of what follows it.
    if (const auto* rope = node.op.get_if<RopeTableOp>())
      return !rope->long_frequencies.empty() && longest > rope->short_length;
    // An op that needs the bounds of the sequences looks at earlier tokens.
    return !node.is<AttentionOp>() && std::any_of(node.operands.begin(), node.operands.end(), is_offsets);
  });
}

void share_prompts(Program& program) {
  Graph& graph = program.graph;
  CompileOptions& options = program.options;
  const int64_t limit = options.limits.sequence_length;
  options.shares_prompts = options.purpose != Purpose::decode &&
                           can_share_prompts(graph, limit > 0 ? limit : options.capacity.tokens);
  if (!options.shares_prompts) return;
  for (Node& node : graph.nodes) {
    if (!node.is<AttentionOp>()) continue;
    auto t = node.get<AttentionOp>();
    t.prompts = graph.input(Input::prompts);
    node = node.with(node.op.as<AttentionOp>(), t);
  }
}

}  // namespace lathe
