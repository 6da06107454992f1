#include "train/plan.h"

#include "core/error.h"
#include "core/os/launcher.h"
#include "core/progress.h"
#include "ops/experts/expert_linear.h"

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

}  // namespace

std::string TrainPlan::summary() const {
  const CompileOptions& options = program.options;
  return fmt::format("micro-batches of up to {} tokens{}{}{}", format_count(options.capacity.tokens),
                     options.recompute == Recompute::blocks  ? ", recomputing each block"
                     : options.recompute == Recompute::cheap ? ", recomputing norms and activations"
                                                             : "",
                     options.pack_weights ? "" : ", weights not packed",
                     options.sharding.ranks > 1 ? fmt::format(", ZeRO-{} on {} ranks", options.sharding.stage,
                                                              options.sharding.ranks)
                                                : "");
}

TrainPlan plan_training(const Graph& graph, const DeviceContext& device, const TrainOptions& options,
                        int64_t longest, bool validates, std::optional<int64_t> ranks,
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
  // Ranks on one host share its memory, and all of them have to come to the same plan.
  const int sharers = backend.is_host() && device.ranks->size() > 1 ? local_ranks() : 1;
  const int64_t own = usable_memory(backend) / sharers;
  const auto usable = static_cast<int64_t>(device.ranks->min(static_cast<double>(own)));
  const int64_t size = ranks.value_or(device.ranks->size());
  bool is_tight = false;
  const auto plan_with = [&](int64_t tokens, Recompute recompute, int64_t stage, bool pack) {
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
    TrainPlan plan{.program = compile(graph, how, backend), .usable_memory = usable};
    std::vector<const Program*> programs{&plan.program};
    how.purpose = Purpose::score;
    how.weighs_tokens = false;
    if (validates) programs.push_back(&plan.validation.emplace(compile(graph, how, backend)));
    how.shares_prompts = needs.shares_prompts;
    if (reference) programs.push_back(&plan.reference.emplace(compile(*reference, how, backend)));
    const SideProgram side = beside ? beside(plan.program.options, backend) : SideProgram();
    if (beside) programs.push_back(&side.program);
    plan.memory = plan_memory(programs, backend);
    if (side.bytes_within) {
      // The cache and the activations get equal shares of what the weights and the optimizer leave.
      const int64_t left = usable - plan.memory.total(),
                    share = is_tight ? left : (left + plan.memory.activations) / 2;
      plan.cache_budget = options.cache_budget > 0 ? options.cache_budget : std::max<int64_t>(share, 1);
    }
    plan.memory.kv_cache = side.bytes_within ? side.bytes_within(plan.cache_budget)
                                             : CachePlan(side.program, side.cache).bytes();
    return plan;
  };
  // A recurrence multiplies one row of each sequence at a time, so it needs many of them to run at full
  // speed.
  const bool recurs = graph.is_recurrent();
  const int64_t wanted = options.max_tokens > 0 ? options.max_tokens
                                                : std::max(sparsity_of(graph) * backend.full_speed_tokens(),
                                                           (recurs ? 64 : 1) * largest);
  const int64_t most = std::min(wanted, ceil_div(options.batch, size) * needs.examples_per_row * longest);
  const int64_t least = options.max_tokens > 0 ? most : largest;

  const int64_t first_stage = size > 1 ? options.zero.value_or(1) : 0,
                last_stage = size > 1 ? options.zero.value_or(3) : 0;

  // Whoever quantizes a base is after memory, and the cheap level saves a quarter of the activations.
  const bool saves_memory =
      std::any_of(graph.parameters.begin(), graph.parameters.end(),
                  [](const Parameter& parameter) { return parameter.quantized || parameter.in_blocks(); });

  // In order of their cost in speed: each level of recomputation, with the fewest tokens worth trying at it.
  TrainPlan plan;
  for (const auto& [recompute, floor] :
       {std::pair{Recompute::none, most / 2}, {Recompute::cheap, most / 4}, {Recompute::blocks, least}}) {
    if (recompute == Recompute::none && saves_memory) continue;
    for (int64_t stage = first_stage; stage <= last_stage; ++stage) {
      for (int64_t tokens = most;; tokens = std::max(tokens / 2, least)) {
        for (const bool pack : {true, false}) {
          plan = plan_with(tokens, recompute, stage, pack);
          if (plan.fits()) return plan;
        }
        if (tokens <= std::max(floor, least)) break;
      }
    }
  }
  if (plan.cache_budget == 0) return plan;
  is_tight = true;  // the cache gives way too
  return plan_with(least, Recompute::blocks, last_stage, false);
}

void require_fit(const TrainPlan& plan, const DeviceContext& device) {
  const bool full = plan.memory.trained_weights > plan.memory.frozen_weights;
  const std::string remedy =
      full ? "Try more ranks with --zero 3, finetune --method lora, a smaller model, or shorter "
             "examples (--max-length, --seq) with a lower --max-tokens."
           : "Try a lower --max-length and --max-tokens, --recompute, or a smaller model.";
  require_fit(plan.memory, *device.backend,
              remedy + (plan.cache_budget > 0
                            ? " Rollouts need less with a lower --max-new-tokens or --rollout-batch."
                            : ""),
              plan.usable_memory);
}

}  // namespace lathe
