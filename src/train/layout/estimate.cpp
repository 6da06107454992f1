#include "train/layout/estimate.h"

#include <algorithm>
#include <functional>

#include "graph/passes/pipeline/schedule.h"

namespace lathe {
namespace {

constexpr size_t kProposedLayouts = 3;

double flops_of_sequence(const Flops& flops, int64_t length) {
  const auto tokens = static_cast<double>(length);
  return tokens * (flops.per_token + flops.per_squared_length * tokens);
}

// Of the whole model's training step, for one sequence.
double model_flops(const TrainingToPlace& job) {
  const CompileOptions how{
      Purpose::train, job.device.compute_dtype, {job.length, 1, job.length}, {job.length}};
  return flops_of_sequence(flops_of(compile(job.model, how, *job.device.backend).graph), job.length);
}

// For `bytes` to a group that spreads over `span` consecutive ranks.
double seconds_to_send(int64_t bytes, int64_t span, const ClusterSpeeds& speeds) {
  return static_cast<double>(bytes) / 1e9 /
         (span <= speeds.ranks_per_node ? speeds.within_node : speeds.between_nodes);
}

// A stage's FLOPs with recomputation, relative to those without.
double recomputation_factor(const Graph& graph, int64_t length) {
  double recomputed = 0;
  for (const Node& node : graph.nodes)
    recomputed += node.recomputed ? flops_of_sequence(flops_of(graph, node), length) : 0;
  return recomputed > 0 ? 1 + recomputed / flops_of_sequence(flops_of(graph), length) : 1;
}

LayoutEstimate estimate_with(const TrainingToPlace& job, const RankLayout& layout, double useful_flops) {
  LayoutEstimate estimate{layout,
                          plan_training(job.model, job.device, job.options, job.length, false,
                                        Cluster{layout.ranks, layout.parallelism, job.usable_memory})};
  const CompileOptions& how = estimate.plan.program.options;
  const int64_t sequences = ceil_div(job.options.batch, layout.replicas()),
                tensor = layout.parallelism.tensor;
  estimate.micro_batches = ceil_div(sequences, how.capacity.tokens / job.length);
  estimate.bubble = pipeline_bubble(layout.parallelism.pipeline, estimate.micro_batches);

  // Activations are planned for full micro-batches.
  const auto for_step = [&](int64_t bytes) { return bytes * sequences * job.length / how.capacity.tokens; };
  const double repeated = recomputation_factor(estimate.plan.program.graph, job.length),
               speed = job.speeds.tflops * 1e12;
  double slowest_stage = 0, slowest_reduction = 0;
  for (const StagePlan& stage : estimate.plan.stages) {
    const Traffic traffic{stage.data_bytes_each_step + estimate.micro_batches * stage.data_bytes,
                          for_step(stage.tensor_bytes), for_step(stage.bytes_sent) + stage.tied_bytes};
    estimate.traffic.push_back(traffic);
    const double flops =
        repeated * static_cast<double>(sequences) * flops_of_sequence(stage.flops, job.length);
    slowest_stage =
        std::max(slowest_stage, flops / speed + seconds_to_send(traffic.tensor, tensor, job.speeds) +
                                    seconds_to_send(traffic.pipeline, layout.ranks, job.speeds));
    slowest_reduction =
        std::max(slowest_reduction, seconds_to_send(traffic.data, tensor * layout.replicas(), job.speeds));
  }
  const double seconds = slowest_stage / (1 - estimate.bubble) + slowest_reduction;
  estimate.efficiency = useful_flops * static_cast<double>(job.options.batch) /
                        (speed * static_cast<double>(layout.ranks) * seconds);
  return estimate;
}

// Those that work, with the shortest pipelines first.
std::vector<RankLayout> layouts_of(const TrainingToPlace& job, int64_t ranks) {
  std::vector<RankLayout> layouts;
  for (int pipeline = 1; pipeline <= ranks; ++pipeline) {
    for (int tensor = 1; tensor <= job.speeds.ranks_per_node; ++tensor) {
      const RankLayout layout{ranks, {tensor, pipeline}};
      if (ranks % layout.parallelism.ranks_per_replica() == 0 &&
          (ranks <= job.speeds.ranks_per_node || job.speeds.ranks_per_node % tensor == 0) &&
          why_not_layout(job.model, layout, Workload::training).empty())
        layouts.push_back(layout);
    }
  }
  return layouts;
}

// No rank can hold less than a 16-bit copy and an f32 gradient of its share, unless ZeRO shards them too.
bool may_fit_at_stage_1(const TrainingToPlace& job, const RankLayout& layout) {
  int64_t bytes = 0;
  for (const Parameter& parameter : job.model.parameters)
    bytes += parameter.trained ? 6 * parameter.size() : 0;
  return bytes / layout.parallelism.ranks_per_replica() <=
         job.usable_memory.value_or(usable_memory(*job.device.backend));
}

}  // namespace

LayoutEstimate estimate_layout(const TrainingToPlace& job, const RankLayout& layout) {
  return estimate_with(job, layout, model_flops(job));
}

std::vector<LayoutEstimate> propose_layouts(const TrainingToPlace& job, int64_t ranks) {
  const double useful_flops = model_flops(job);
  std::vector<LayoutEstimate> best;
  std::optional<LayoutEstimate> leanest;
  const auto consider = [&](const RankLayout& layout, std::optional<int64_t> zero) {
    TrainingToPlace variant = job;
    variant.options.zero = zero;
    LayoutEstimate estimate = estimate_with(variant, layout, useful_flops);
    if (!estimate.plan.fits()) {
      if (!leanest || estimate.plan.memory.total() < leanest->plan.memory.total())
        leanest = std::move(estimate);
      return false;
    }
    const auto place =
        std::ranges::upper_bound(best, estimate.efficiency, std::greater(), &LayoutEstimate::efficiency);
    best.insert(place, std::move(estimate));
    if (best.size() > kProposedLayouts) best.pop_back();
    return true;
  };
  for (const RankLayout& layout : layouts_of(job, ranks)) {
    // Long pipelines are slow to plan, so skip one that its bubble alone rules out.
    const double at_best =
        1 - pipeline_bubble(layout.parallelism.pipeline, ceil_div(job.options.batch, layout.replicas()));
    if (best.size() == kProposedLayouts && at_best <= best.back().efficiency) continue;
    // Higher stages send weights or gradients in every micro-batch, which recomputing seldom costs as much
    // as.
    const bool tries_stage_1 = !job.options.zero && layout.replicas() > 1 && may_fit_at_stage_1(job, layout);
    if (!tries_stage_1 || !consider(layout, 1)) consider(layout, job.options.zero);
  }
  if (best.empty()) best.push_back(std::move(leanest.value()));
  return best;
}

}  // namespace lathe
