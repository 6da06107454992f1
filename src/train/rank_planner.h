#pragma once

#include <optional>

#include "graph/passes/pipeline/stages.h"
#include "train/plan.h"

namespace lathe {

// Compiles a plan's programs for the ranks of one replica, and adds up their memory. Every rank works out
// every stage's, so all come to the same plan without a message.
class RankPlanner {
 public:
  // As for plan_training(). They must outlive the planner.
  struct Job {
    const Graph& model;
    const Graph* reference;
    const Backend& backend;
    const PlanBeside& beside;
    const ObjectiveNeeds& needs;
    bool validates;
    int64_t usable_memory, cache_budget;
  };

  RankPlanner(const Job& job, Parallelism parallelism, int64_t longest);

  // With the first rank's programs. Unless it is `thorough`, it ends at the first stage that does not fit. If
  // memory `is_tight`, a KV cache takes what is left, and not a share.
  TrainPlan plan(const CompileOptions& how, bool thorough = false, bool is_tight = false) const;
  // The same plan, with the programs of the rank at `position`.
  TrainPlan for_rank(TrainPlan plan, MeshPosition position) const;

 private:
  // One rank's parts.
  struct Graphs {
    Graph model;
    std::optional<Graph> reference;
  };

  Graphs graphs_at(MeshPosition position) const;
  void compile_programs(TrainPlan& plan, const Graphs& graphs, CompileOptions how) const;
  void add_up_memory(TrainPlan& plan, bool is_tight) const;

  const Job job_;
  const Parallelism parallelism_;
  const StageBounds bounds_;
  std::vector<Graphs> stages_;  // on the first tensor rank, whose parts are the largest
};

}  // namespace lathe
