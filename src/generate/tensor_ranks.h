#pragma once

#include <span>
#include <vector>

#include "models/model.h"

// Planning for inference on the ranks of a tensor group.
namespace lathe {

TensorRank tensor_rank_of(const DeviceContext& device);

// One rank's graphs of models that share a list of parameters, as adapters of one base do. They still share
// it, though each splits only the parameters that it uses.
std::vector<Graph> split_together(std::span<const Model* const> models, TensorRank rank);

// What a plan may fill, on the rank of the tensor group that has least. Each of them calls it.
int64_t usable_memory_of_group(const DeviceContext& device);

}  // namespace lathe
