#include "generate/tensor_ranks.h"

#include "core/os/launcher.h"
#include "graph/passes/tensor/split.h"
#include "runtime/memory_plan.h"

namespace lathe {

TensorRank tensor_rank_of(const DeviceContext& device) {
  return {device.mesh.tensor().size(), device.mesh.tensor().rank()};
}

std::vector<Graph> split_together(std::span<const Model* const> models, TensorRank rank) {
  std::vector<Graph> graphs;
  for (const Model* model : models) graphs.push_back(split_tensors(model->graph(), rank));
  for (const Graph& graph : graphs) {
    for (size_t i = 0; i < graph.parameters.size(); ++i) {
      for (Graph& other : graphs) {
        if (graph.parameters[i].part && i < other.parameters.size() && !other.parameters[i].part)
          other.parameters[i] = graph.parameters[i];
      }
    }
  }
  return graphs;
}

int64_t usable_memory_of_group(const DeviceContext& device) {
  Ranks& group = device.mesh.tensor();
  const int sharers = device.backend->is_host() && group.size() > 1 ? local_ranks() : 1;
  const int64_t own = usable_memory(*device.backend) / sharers;
  return static_cast<int64_t>(group.min(static_cast<double>(own)));
}

}  // namespace lathe
