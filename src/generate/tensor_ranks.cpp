#include "generate/tensor_ranks.h"

#include <map>

#include "core/error.h"
#include "graph/passes/tensor/split.h"
#include "runtime/memory_plan.h"

namespace lathe {

TensorRank tensor_rank_of(const DeviceContext& device) {
  return {device.mesh.tensor().size(), device.mesh.tensor().rank()};
}

std::vector<Graph> split_together(std::span<const Model* const> models, TensorRank rank) {
  std::vector<Graph> graphs;
  for (const Model* model : models) graphs.push_back(split_tensors(model->graph(), rank));
  if (rank.size == 1) return graphs;
  std::map<size_t, const Parameter*> parts;  // by index, from the first graph that splits it
  for (const Graph& graph : graphs) {
    const std::vector<Parameter>& parameters = graph.parameters;
    for (size_t i = 0; i < parameters.size(); ++i) {
      if (!parameters[i].part) continue;
      const TensorPart &own = *parameters[i].part,
                       &first = *parts.try_emplace(i, &parameters[i]).first->second->part;
      // As when an adapter replaces a quantized matrix, whose blocks decided its neighbours' shares.
      if (own.axis != first.axis || own.stripes != first.stripes) {
        fail_input(
            "an adapter and its base would split {} differently over {} tensor ranks. Merge the adapter with "
            "lathe export, or change --tensor-parallel.",
            parameters[i].name(), rank.size);
      }
    }
  }
  for (Graph& graph : graphs) {
    for (const auto& [i, part] : parts) {
      // An adapter's graph has empty entries for the other adapters.
      if (i < graph.parameters.size() && !graph.parameters[i].part && !graph.parameters[i].pieces.empty())
        graph.parameters[i] = *part;
    }
  }
  return graphs;
}

int64_t usable_memory_of_group(const DeviceContext& device) {
  const auto own = static_cast<double>(usable_memory_of_rank(device));
  return static_cast<int64_t>(device.mesh.tensor().min(own));
}

}  // namespace lathe
