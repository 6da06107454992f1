#include "graph/passes/quantize.h"

#include <fmt/format.h>

#include "core/progress.h"
#include "quant/blocks.h"

namespace lathe {
namespace {

// The narrowest type in which `node` should read `weight`.
DType narrowest_type(const Graph& graph, const Node& node, Value weight, DType wanted) {
  // The head's errors go straight into the logits, and an embedding costs no time.
  if (node.is<LinearOp>() && node.get<LinearOp>().weight == weight)
    return node.get<LinearOp>().y == graph.output ? DType::int8 : wanted;
  if (node.is<EmbeddingOp>()) {
    const ValueInfo& ids = graph[node.get<EmbeddingOp>().ids];
    if (ids.storage == Storage::input && static_cast<Input>(ids.index) == Input::ids) return DType::int8;
  }
  return DType::f32;
}

}  // namespace

void quantize(Graph& graph, DType type) {
  // Each parameter takes the widest type that one of its readers asks for.
  std::vector<DType> types(graph.parameters.size(), type);
  for (const Node& node : graph.nodes) {
    node.each_operand([&](Value value, char) {
      if (graph[value].storage != Storage::parameter) return;
      DType& chosen = types[graph[value].index];
      const DType narrowest = narrowest_type(graph, node, value, type);
      if (chosen == DType::int4 || narrowest == DType::f32) chosen = narrowest;
    });
  }

  std::vector<const Parameter*> uneven;
  for (size_t i = 0; i < types.size(); ++i) {
    Parameter& parameter = graph.parameters[i];
    if (parameter.role != Parameter::Role::matrix || parameter.trained || !is_quantized(types[i])) continue;
    if (parameter.cols % kBlockWidth == 0) {
      parameter.quantized = types[i];
    } else {
      uneven.push_back(&parameter);
    }
  }
  if (uneven.empty()) return;
  note(fmt::format("{} is not quantized, because its width of {} is not a multiple of {}.{}",
                   uneven[0]->name(), uneven[0]->cols, kBlockWidth,
                   uneven.size() > 1 ? fmt::format(" Nor are {} more like it.", uneven.size() - 1) : ""));
}

}  // namespace lathe
