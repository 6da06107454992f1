#include "train/rank_planner.h"

#include <algorithm>

#include "graph/passes/tensor/split.h"
#include "runtime/tensor_group.h"

namespace lathe {
namespace {

int64_t tied_gradient_bytes(const Program& program) {
  int64_t bytes = 0;
  for (const Parameter& parameter : program.graph.parameters) {
    if (parameter.trained && parameter.placement == Placement::both_ends)
      bytes += 4 * program.options.sharding.kept(parameter);
  }
  return bytes;
}

}  // namespace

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
    const int64_t each_step = traffic_per_step(plan.program, 0);
    first.stages.push_back({.blocks = bounds_[stage + 1] - bounds_[stage],
                            .memory = plan.memory,
                            .flops = flops_of(graph),
                            .bytes_sent = sent(false) + sent(true),
                            .tensor_bytes = tensor_traffic(plan.program),
                            .data_bytes = traffic_per_step(plan.program, 1) - each_step,
                            .data_bytes_each_step = each_step,
                            .tied_bytes = tied_gradient_bytes(plan.program)});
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
