#include "train/rank_planner.h"

#include <algorithm>

#include "graph/passes/tensor/split.h"

namespace lathe {

RankPlanner::RankPlanner(const Job& job, Parallelism parallelism, int64_t longest)
    : job_(job),
      parallelism_(parallelism),
      bounds_(balance_stages(job.model, parallelism.pipeline, longest)) {
  for (int stage = 0; stage < parallelism.pipeline; ++stage)
    stages_.push_back(graphs_at({.pipeline = stage}));
}

// The stages come first, as a tensor rank may hold a parameter that it does not read.
RankPlanner::Graphs RankPlanner::graphs_at(MeshPosition position) const {
  const auto part_of = [&](const Graph& whole) {
    return split_tensors(assign_stages(whole, bounds_, position.pipeline),
                         {parallelism_.tensor, position.tensor});
  };
  return {part_of(job_.model), job_.reference ? std::optional(part_of(*job_.reference)) : std::nullopt};
}

void RankPlanner::compile_programs(TrainPlan& plan, const Graphs& graphs, CompileOptions how) const {
  plan.program = compile(graphs.model, how, job_.backend);
  how.purpose = Purpose::score;
  how.weighs_tokens = false;
  if (job_.validates) plan.validation = compile(graphs.model, how, job_.backend);
  if (!graphs.reference) return;
  how.shares_prompts = job_.needs.shares_prompts;
  plan.reference = compile(*graphs.reference, how, job_.backend);
  // The reference does not read the trained parameters, so only the policy's graph says where those are.
  std::ranges::copy(plan.program.graph.parameters, plan.reference->graph.parameters.begin());
}

void RankPlanner::add_up_memory(TrainPlan& plan, bool is_tight) const {
  std::vector<const Program*> programs{&plan.program};
  if (plan.validation) programs.push_back(&*plan.validation);
  if (plan.reference) programs.push_back(&*plan.reference);
  const SideProgram side = job_.beside ? job_.beside(plan.program.options, job_.backend) : SideProgram();
  if (job_.beside) programs.push_back(&side.program);
  plan.memory = plan_memory(programs, job_.backend);
  if (side.bytes_within) {
    // The cache and the activations get equal shares of what the weights and the optimizer leave.
    const int64_t left = job_.usable_memory - plan.memory.total(),
                  share = is_tight ? left : (left + plan.memory.activations) / 2;
    plan.cache_budget = job_.cache_budget > 0 ? job_.cache_budget : std::max<int64_t>(share, 1);
  }
  plan.memory.kv_cache =
      side.bytes_within ? side.bytes_within(plan.cache_budget) : CachePlan(side.program, side.cache).bytes();
}

TrainPlan RankPlanner::plan(const CompileOptions& how, bool thorough, bool is_tight) const {
  TrainPlan first{.usable_memory = job_.usable_memory};
  for (int32_t stage = 0; stage < parallelism_.pipeline && (stage == 0 || thorough || first.fits());
       ++stage) {
    TrainPlan later;
    TrainPlan& plan = stage == 0 ? first : later;
    compile_programs(plan, stages_[stage], how);
    add_up_memory(plan, is_tight);
    const Graph& graph = plan.program.graph;
    const auto sent = [&](bool backward) {
      return message_bytes(graph, {.sends = true, .backward = backward}, plan.program.options.capacity);
    };
    first.stages.push_back(
        {bounds_[stage + 1] - bounds_[stage], plan.memory, flops_of(graph), sent(false) + sent(true)});
    if (plan.memory.total() > first.memory.total()) first.memory = plan.memory;
  }
  return first;
}

TrainPlan RankPlanner::for_rank(TrainPlan plan, MeshPosition position) const {
  if (position.tensor > 0 || position.pipeline > 0)
    compile_programs(plan, graphs_at(position), plan.program.options);
  return plan;
}

}  // namespace lathe
