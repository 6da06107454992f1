#pragma once

#include <span>
#include <string>

#include "core/json_fwd.h"
#include "core/options/fields.h"
#include "train/layout/estimate.h"

// The part of `lathe explain` that is about many ranks.
namespace lathe::cli {

struct ClusterOptions {
  int64_t ranks = 1;
  Parallelism parallelism;
  std::optional<double> memory;  // of a device, in GiB
  ClusterSpeeds speeds;
  bool has_ranks = false;  // else there are as many as the layout needs
  bool proposes = false;   // the memory is given, and the layout is not

  RankLayout layout() const { return {ranks, parallelism}; }
  int64_t device_bytes() const { return static_cast<int64_t>(memory.value() * (1 << 30)); }
  // What a plan may fill of that, or else of `device`.
  int64_t usable_memory(const DeviceContext& device) const;
};

void add_cluster_fields(Fields& fields, ClusterOptions& options);

Json json_of(const MemoryPlan& plan);
Json json_of(const LayoutEstimate& estimate);

// Each stage's layers, memory and traffic, and the bubble.
std::string stage_table(const LayoutEstimate& estimate);
// The flags of the first, and a row for each.
std::string proposal_table(std::span<const LayoutEstimate> proposed);

}  // namespace lathe::cli
