#include "cli/commands/explain_layout.h"

#include <fmt/format.h>

#include "core/json.h"
#include "core/progress.h"
#include "runtime/device_fields.h"
#include "train/recompute_names.h"

namespace lathe::cli {
namespace {

std::string flags_for(const LayoutEstimate& estimate) {
  const CompileOptions& how = estimate.plan.program.options;
  const auto [tensor, pipeline] = estimate.layout.parallelism;
  return fmt::format("--tensor-parallel {} --pipeline-parallel {} --zero {} --recompute {} --max-tokens {}",
                     tensor, pipeline, how.sharding.stage, name_of(estimate.plan.program.options.recompute),
                     how.capacity.tokens);
}

}  // namespace

int64_t ClusterOptions::usable_memory(const DeviceContext& device) const {
  return memory ? usable_share(device_bytes()) : lathe::usable_memory(*device.backend);
}

void add_cluster_fields(Fields& f, ClusterOptions& o) {
  constexpr Range kSpeed{1e-3, 1e6};
  f.group("Ranks");
  f.add("--ranks", o.ranks, {1, 65536}, "Show the program and plan of the first of this many ranks");
  add_parallelism_fields(f, o.parallelism, /*trains=*/true);
  f.add("--device-memory", o.memory, {1e-4, 1e6},
        "GiB of each rank's device. Without a layout, one is proposed");
  f.add("--ranks-per-node", o.speeds.ranks_per_node, {1, 1024},
        "How many ranks share a machine's fast links");
  f.add("--tflops", o.speeds.tflops, kSpeed, "What a rank's matmuls are assumed to sustain");
  f.add("--node-bandwidth", o.speeds.within_node, kSpeed,
        "GB/s that a rank is assumed to send within a machine");
  f.add("--network-bandwidth", o.speeds.between_nodes, kSpeed, "And to other machines");
}

Json json_of(const MemoryPlan& plan) {
  Json memory;
  for (const auto& [name, bytes] : plan.parts()) memory[name] = bytes;
  return memory;
}

Json json_of(const LayoutEstimate& estimate) {
  const TrainPlan& plan = estimate.plan;
  Json stages = Json::array();
  for (size_t i = 0; i < plan.stages.size(); ++i) {
    const Traffic& sent = estimate.traffic[i];
    stages.push_back(
        {{"layers", plan.stages[i].blocks},
         {"memory", json_of(plan.stages[i].memory)},
         {"traffic", {{"data", sent.data}, {"tensor", sent.tensor}, {"pipeline", sent.pipeline}}}});
  }
  return {{"ranks", estimate.layout.ranks},
          {"tensor_parallel", estimate.layout.parallelism.tensor},
          {"pipeline_parallel", estimate.layout.parallelism.pipeline},
          {"data_parallel", estimate.layout.replicas()},
          {"zero", plan.program.options.sharding.stage},
          {"recompute", name_of(estimate.plan.program.options.recompute)},
          {"max_tokens", plan.program.options.capacity.tokens},
          {"micro_batches", estimate.micro_batches},
          {"bubble", estimate.bubble},
          {"estimated_efficiency", estimate.efficiency},
          {"fits", plan.fits()},
          {"flags", flags_for(estimate)},
          {"stages", stages}};
}

std::string stage_table(const LayoutEstimate& estimate) {
  const RankLayout& layout = estimate.layout;
  const int64_t in_stage = layout.ranks / layout.parallelism.pipeline;
  std::string text = fmt::format(
      "\n{} ranks = {} tensor x {} pipeline x {} data, with {}\nMemory of a rank, and what it sends in a "
      "step to "
      "each of its groups:\n{:>7}{:>12}{:>8}{:>12}{:>12}{:>12}{:>12}\n",
      format_count(layout.ranks), layout.parallelism.tensor, layout.parallelism.pipeline, layout.replicas(),
      estimate.plan.summary(), "stage", "ranks", "layers", "memory", "tensor", "pipeline", "data");
  for (int64_t i = 0; i < std::ssize(estimate.plan.stages); ++i) {
    const StagePlan& stage = estimate.plan.stages[i];
    const Traffic& sent = estimate.traffic[i];
    text += fmt::format(
        "{:>7}{:>12}{:>8}{:>12}{:>12}{:>12}{:>12}\n", i,
        in_stage == 1 ? std::to_string(i) : fmt::format("{}-{}", i * in_stage, (i + 1) * in_stage - 1),
        stage.blocks, format_bytes(stage.memory.total()), format_bytes(sent.tensor),
        format_bytes(sent.pipeline), format_bytes(sent.data));
  }
  return text + fmt::format(
                    "Micro-batches in a step: {}. Pipeline bubble: {:.1f}%. Estimated efficiency: {:.0f}%.\n",
                    estimate.micro_batches, 100 * estimate.bubble, 100 * estimate.efficiency);
}

std::string proposal_table(std::span<const LayoutEstimate> proposed) {
  if (proposed.empty()) return "";
  if (const TrainPlan& plan = proposed.front().plan; !plan.fits()) {
    return fmt::format(
        "\nNo layout fits: the one above needs least, {} of a device's {}. Try more ranks, a shorter --seq, "
        "or "
        "--method lora.\n",
        format_bytes(plan.memory.total()), format_bytes(plan.usable_memory));
  }
  std::string text =
      fmt::format("\nThe best layouts, by an estimate:\n{:>8}{:>10}{:>6}{:>6}{:>11}{:>12}{:>8}{:>12}\n",
                  "tensor", "pipeline", "data", "ZeRO", "recompute", "memory", "bubble", "efficiency");
  for (const LayoutEstimate& estimate : proposed) {
    const RankLayout& layout = estimate.layout;
    text += fmt::format(
        "{:>8}{:>10}{:>6}{:>6}{:>11}{:>12}{:>7.1f}%{:>11.0f}%\n", layout.parallelism.tensor,
        layout.parallelism.pipeline, layout.replicas(), estimate.plan.program.options.sharding.stage,
        name_of(estimate.plan.program.options.recompute), format_bytes(estimate.plan.memory.total()),
        100 * estimate.bubble, 100 * estimate.efficiency);
  }
  return text + fmt::format("Proposed: {}\n", flags_for(proposed.front()));
}

}  // namespace lathe::cli
