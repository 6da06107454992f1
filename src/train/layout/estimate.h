#pragma once

#include <vector>

#include "graph/layout_check.h"
#include "train/plan.h"

// What training would cost on ranks that are not there, and which layout to choose for them.
namespace lathe {

// Assumptions, not measurements. Only their ratios decide between layouts.
struct ClusterSpeeds {
  int64_t ranks_per_node = 8;
  double tflops = 400;  // that a rank's matmuls sustain
  // What one rank can send, in GB/s.
  double within_node = 200, between_nodes = 25;
};

// The bytes that a rank sends to each of its groups.
struct Traffic {
  int64_t data = 0, tensor = 0, pipeline = 0;
};

struct LayoutEstimate {
  RankLayout layout;
  TrainPlan plan;
  int64_t micro_batches = 0;     // in a step
  std::vector<Traffic> traffic;  // in a step, by stage
  double bubble = 0;
  // The share of a step that the model's own matmuls would take on all ranks. The rest is the bubble,
  // recomputation, uneven work, and traffic, none of which is taken to overlap with them.
  double efficiency = 0;
};

// What stays the same from one layout to the next. Every sequence has `length` tokens.
struct TrainingToPlace {
  const Graph& model;
  const DeviceContext& device;
  TrainOptions options;
  int64_t length = 0;
  std::optional<int64_t> usable_memory;  // default: the device's
  ClusterSpeeds speeds;
};

// The layout must be one that works.
LayoutEstimate estimate_layout(const TrainingToPlace& job, const RankLayout& layout);

// The most efficient layouts of `ranks` that fit, best first. A tensor group stays within a node. If none
// fits, it gives the one that needs least memory.
std::vector<LayoutEstimate> propose_layouts(const TrainingToPlace& job, int64_t ranks);

}  // namespace lathe
