#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "graph/graph.h"

namespace lathe {

// The forward or backward pass of one micro-batch on one stage.
struct StagePass {
  int64_t micro_batch = 0;
  bool backward = false;
};

// The most micro-batches whose activations a stage holds.
inline int64_t most_in_flight(PipelineRank rank) { return rank.stages - rank.stage; }

// 1F1B: a stage runs forward passes until the first gradients can have come back, and then alternates.
inline std::vector<StagePass> one_forward_one_backward(PipelineRank rank, int64_t micro_batches) {
  std::vector<StagePass> passes;
  for (int64_t forward = 0, backward = 0; backward < micro_batches; ++backward) {
    while (forward < std::min(backward + most_in_flight(rank), micro_batches)) passes.push_back({forward++});
    passes.push_back({backward, true});
  }
  return passes;
}

// The share of a step in which a stage waits for the pipeline to fill or drain, if all stages are equally
// fast.
inline double pipeline_bubble(int64_t stages, int64_t micro_batches) {
  return static_cast<double>(stages - 1) / static_cast<double>(micro_batches + stages - 1);
}

}  // namespace lathe
