#include "train/plan.h"

#include <fmt/ranges.h>

#include "core/error.h"
#include "core/progress.h"
#include "ops/experts/expert_linear.h"
#include "train/rank_planner.h"

namespace lathe {
namespace {

// Each expert gets only a share of the tokens, so a mixture needs more of them to run at full speed. It is at
// most 4 times as many, since the activations grow with them.
int64_t sparsity_of(const Graph& graph) {
  for (const Node& node : graph.nodes) {
    if (const auto* op = node.op.get_if<ExpertLinearOp>())
      return std::min<int64_t>(op->all_experts() / op->top, 4);
  }
  return 1;
}

// With at least this many micro-batches for each stage, a pipeline is idle for under a ninth of a step.
constexpr int64_t kMicroBatchesPerStage = 8;

std::string describe_split(const TrainPlan& plan) {
  std::string text;
  if (const int64_t size = plan.program.graph.tensor.size; size > 1)
    text = fmt::format(", {} tensor ranks", size);
  std::vector<int64_t> blocks;
  blocks.reserve(plan.stages.size());
  for (const StagePlan& stage : plan.stages) blocks.push_back(stage.blocks);
  if (blocks.size() > 1)
    text += fmt::format(", {} stages of {} layers", blocks.size(), fmt::join(blocks, "+"));
  return text;
}

}  // namespace

std::string TrainPlan::summary() const {
  const CompileOptions& options = program.options;
  return fmt::format(
      "micro-batches of up to {} tokens{}{}{}{}", format_count(options.capacity.tokens),
      options.recompute == Recompute::blocks  ? ", recomputing each block"
      : options.recompute == Recompute::mlp   ? ", recomputing norms and the first half of each MLP"
      : options.recompute == Recompute::cheap ? ", recomputing norms and activations"
                                              : "",
      options.pack_weights ? "" : ", weights not packed", describe_split(*this),
      options.sharding.ranks > 1
          ? fmt::format(", ZeRO-{} on {} ranks", options.sharding.stage, options.sharding.ranks)
          : "");
}

TrainPlan plan_training(const Graph& graph, const DeviceContext& device, const TrainOptions& options,
                        int64_t longest, bool validates, const std::optional<Cluster>& cluster,
                        const PlanBeside& beside, const ObjectiveNeeds& needs, const Graph* reference) {
  const Backend& backend = *device.backend;
  const int64_t largest = std::max(longest, needs.longest_group),
                examples = options.batch * needs.examples_per_row;
  if (options.max_tokens > 0 && options.max_tokens < largest) {
    fail_input(
        "--max-tokens {} cannot hold the longest {}, which has {} tokens. Raise it, or shorten the "
        "examples with --max-length or --seq.",
        options.max_tokens, largest > longest ? "prompt with its answers" : "example", largest);
  }
  // All ranks have to come to the same plan.
  const int64_t own = usable_memory_of_rank(device);
  const Cluster devices = cluster.value_or(Cluster{device.ranks->size(), device.mesh.parallelism()});
  const int64_t usable =
      devices.usable_memory.value_or(static_cast<int64_t>(device.ranks->min(static_cast<double>(own))));
  const int64_t size = devices.ranks / devices.parallelism.ranks_per_replica(),
                stages = devices.parallelism.pipeline;
  if (beside && stages > 1) fail("plan_training: a pipeline has no room for a program of the whole model");
  const RankPlanner planner(
      {graph, reference, backend, beside, needs, validates, usable, options.cache_budget},
      devices.parallelism, longest);
  const MeshPosition position = cluster ? MeshPosition() : device.mesh.position_of(device.ranks->rank());
  const auto options_with = [&](int64_t tokens, Recompute recompute, int64_t stage, bool pack) {
    CompileOptions how{Purpose::train,
                       device.compute_dtype,
                       // A shared prompt is a sequence of its own.
                       {tokens, std::min(tokens, needs.shares_prompts ? 2 * examples : examples), tokens},
                       {longest},
                       options.recompute.value_or(recompute),
                       pack,
                       {size, stage}};
    how.shares_prompts = needs.shares_prompts && needs.trains_groups;
    how.weighs_tokens = needs.weighs_tokens;
    how.temperature = static_cast<float>(needs.temperature);
    return how;
  };
  // A recurrence multiplies one row of each sequence at a time, so it needs many of them to run at full
  // speed.
  const bool recurs = graph.is_recurrent();
  const int64_t wanted = options.max_tokens > 0 ? options.max_tokens
                                                : std::max(sparsity_of(graph) * backend.full_speed_tokens(),
                                                           (recurs ? 64 : 1) * largest);
  const int64_t rows = ceil_div(options.batch, size);
  const bool fills_pipeline = stages > 1 && options.max_tokens == 0;
  const int64_t rows_together =
      fills_pipeline ? std::max<int64_t>(rows / (kMicroBatchesPerStage * stages), 1) : rows;
  const int64_t most = std::min(wanted, rows_together * needs.examples_per_row * longest);
  const int64_t least = options.max_tokens > 0 ? most : largest;

  const int64_t first_stage = size > 1 ? options.zero.value_or(1) : 0,
                last_stage = size > 1 ? options.zero.value_or(3) : 0;

  // Whoever quantizes a base is after memory, and the cheap level saves a quarter of the activations.
  const bool saves_memory =
      std::any_of(graph.parameters.begin(), graph.parameters.end(),
                  [](const Parameter& parameter) { return parameter.quantized || parameter.in_blocks(); });

  // In order of their cost in speed: each level of recomputation, with the fewest tokens worth trying at it.
  TrainPlan plan;
  for (const auto& [recompute, floor] : {std::pair{Recompute::none, most / 2},
                                         {Recompute::cheap, most / 4},
                                         {Recompute::mlp, most / 4},
                                         {Recompute::blocks, least}}) {
    if (recompute == Recompute::none && saves_memory) continue;
    for (int64_t stage = first_stage; stage <= last_stage; ++stage) {
      for (int64_t tokens = most;; tokens = std::max(tokens / 2, least)) {
        for (const bool pack : {true, false}) {
          plan = planner.plan(options_with(tokens, recompute, stage, pack));
          if (plan.fits()) return planner.for_rank(std::move(plan), position);
        }
        if (tokens <= std::max(floor, least)) break;
      }
    }
  }
  // The cache gives way too.
  const CompileOptions leanest = options_with(least, Recompute::blocks, last_stage, false);
  return planner.for_rank(planner.plan(leanest, /*thorough=*/true, /*is_tight=*/true), position);
}

void refuse_pipeline(const DeviceContext& device, std::string_view what, std::string_view reason,
                     std::string_view instead) {
  if (device.mesh.pipeline().size() > 1)
    fail_input("{} cannot run with --pipeline-parallel, as {}. Use {}.", what, reason, instead);
}

void require_fit(const TrainPlan& plan, const DeviceContext& device) {
  const bool full = plan.memory.trained_weights > plan.memory.frozen_weights;
  const std::string remedy =
      full ? "Try more ranks with --zero 3, --tensor-parallel or --pipeline-parallel, finetune --method "
             "lora, a smaller model, or shorter "
             "examples (--max-length, --seq) with a lower --max-tokens."
           : "Try a lower --max-length and --max-tokens, --recompute, or a smaller model.";
  require_fit(plan.memory, *device.backend,
              remedy + (plan.cache_budget > 0
                            ? " Rollouts need less with a lower --max-new-tokens or --rollout-batch."
                            : ""),
              plan.usable_memory);
}

}  // namespace lathe
