#pragma once

#include <string>

#include "dist/mesh.h"
#include "graph/graph.h"

namespace lathe {

// How many ranks there are, and over how many of them one replica of the model is split.
struct RankLayout {
  int64_t ranks = 1;
  Parallelism parallelism;

  static RankLayout of(const Mesh& mesh) { return {mesh.all().size(), mesh.parallelism()}; }

  int64_t replicas() const { return ranks / parallelism.ranks_per_replica(); }
  // Such as "--tensor-parallel 2 on 4 ranks".
  std::string description() const;
};

enum class Workload : uint8_t {
  training,
  sampling,  // has no pipeline
  serving,   // nor more than one replica
};

// Why the whole `model` cannot run so, as a clause, or nothing if it can. Memory is not considered.
std::string why_not_layout(const Graph& model, const RankLayout& layout, Workload workload);

// Throws InputError with that reason, and with the nearest layout that works.
void check_layout(const Graph& model, const std::string& name, const RankLayout& layout, Workload workload);

}  // namespace lathe
