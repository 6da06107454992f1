#include <algorithm>

#include "backends/devices.h"
#include "backends/generic_gpu.h"
#include "checkpoints/load.h"
#include "checkpoints/model_fields.h"
#include "cli/command.h"
#include "cli/commands/explain_report.h"
#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"
#include "generate/decoder.h"
#include "generate/scorer.h"
#include "graph/passes/quantize.h"
#include "models/presets.h"
#include "ops/nn/attention.h"
#include "train/fields.h"

namespace lathe::cli {
namespace {

Compiled compile_training(const ExplainOptions& o, const Model& model, const DeviceContext& device,
                          int64_t length) {
  const ClusterOptions& cluster = o.cluster;
  if (cluster.ranks == 1 && !cluster.memory) {
    TrainPlan plan = plan_training(model.graph(), device, o.train, length, false);
    return {std::move(plan.program), plan.memory};
  }
  const TrainingToPlace job{model.graph(), device, o.train, length, cluster.usable_memory(device),
                            cluster.speeds};
  std::vector<LayoutEstimate> layouts = cluster.proposes
                                            ? propose_layouts(job, cluster.ranks)
                                            : std::vector{estimate_layout(job, cluster.layout())};
  return {layouts.front().plan.program, layouts.front().plan.memory, {}, std::move(layouts)};
}

// Replicas exchange nothing while they decode, so it proposes the smallest tensor group that fits.
Compiled compile_decoding(const ExplainOptions& o, const Model& model, const DeviceContext& device,
                          int64_t length) {
  const ClusterOptions& cluster = o.cluster;
  DecodeOptions options{o.train.batch, length, o.train.max_tokens};
  if (cluster.memory) options.pages = o.train.batch * ceil_div(length, kPageTokens);
  DecodePlan plan;
  const int64_t largest = cluster.proposes ? cluster.speeds.ranks_per_node : cluster.parallelism.tensor;
  for (int size = cluster.parallelism.tensor; size <= largest; ++size) {
    const RankLayout layout{cluster.has_ranks ? cluster.ranks : size, {size}};
    if (!why_not_layout(model.graph(), layout, Workload::sampling).empty()) continue;
    options.tensor = TensorRank{size};
    plan = plan_decoding(model, device, options);
    if (plan.memory.total() <= cluster.usable_memory(device)) break;
  }
  return {std::move(plan.program), plan.memory, plan.cache};
}

// The plan that the command for this purpose would make.
Compiled compile_for(const ExplainOptions& o, Model& model, const DeviceContext& device) {
  model.check_length(o.length, "--seq");
  const int64_t length = length_for(o, model);
  if (o.method != Method::full || o.purpose == Purpose::train) {
    apply_method(model, o.method, o.lora, o.quantize);
  } else if (o.quantize) {
    quantize(model.graph(), *o.quantize);
  }
  model.check_layout(o.cluster.layout(),
                     o.purpose == Purpose::train ? Workload::training : Workload::sampling);
  if (o.purpose == Purpose::train) return compile_training(o, model, device, length);
  if (o.purpose == Purpose::decode) return compile_decoding(o, model, device, length);
  Program program = compile_for_scoring(model, device, length);
  const MemoryPlan memory = plan_memory({&program}, *device.backend);
  return {std::move(program), memory};
}

// A quantized file says how each of its matrices is held, which a config does not.
void take_stored_formats(std::vector<Parameter>& parameters, const std::vector<Parameter>& stored) {
  if (std::ranges::none_of(stored, &Parameter::in_blocks)) return;
  for (Parameter& parameter : parameters) {
    const auto same = std::ranges::find(stored, parameter.name(), &Parameter::name);
    if (same == stored.end()) continue;
    parameter.stored = same->stored;
    parameter.pieces = same->pieces;
  }
}

}  // namespace

int explain(Invocation& call) {
  ExplainOptions o;
  Flags& flags = call.flags;
  flags.add("--model", o.model, "A folder, a GGUF file or a hub name; only its config is read");
  flags.add("--shape", o.shape, "Or a preset, such as llama-7b, or a config.json");
  flags.choice("--for", o.purpose,
               {{"train", Purpose::train}, {"score", Purpose::score}, {"decode", Purpose::decode}},
               "Which program (default: train)");
  flags.add("--seq", o.length, kSize, "The longest sequence (default: the model's context, up to 512)");
  flags.add("--batch", o.train.batch, {1, 65536}, "Sequences a step");
  add_memory_fields(flags, o.train.max_tokens, o.train.recompute);
  flags.add("--all", o.all, "List every block's instructions");
  flags.add("--json", o.json, "Print one JSON line");
  add_method_fields(flags, o.method, o.lora);
  add_quantize_field(flags, o.quantize, "Quantize the frozen weight matrices");
  add_cluster_fields(flags, o.cluster);
  flags.add("--zero", o.train.zero, {0, 3}, "Their ZeRO stage (default: the first from 1 up that fits)");
  if (!call.parse()) return kDone;
  flags.only_if(
      o.purpose == Purpose::train,
      {"--recompute", "--zero", "--pipeline-parallel", "--tflops", "--node-bandwidth", "--network-bandwidth"},
      "without --for train");
  flags.only_if(o.purpose != Purpose::score,
                {"--max-tokens", "--ranks", "--tensor-parallel", "--device-memory", "--ranks-per-node"},
                "with --for score");
  if (o.model.empty() == o.shape.empty()) fail_input("give either --model or --shape.");

  ClusterOptions& cluster = o.cluster;
  cluster.has_ranks = flags.given("--ranks");
  if (!cluster.has_ranks) cluster.ranks = cluster.parallelism.ranks_per_replica();
  cluster.proposes =
      cluster.memory && !flags.given("--tensor-parallel") && !flags.given("--pipeline-parallel");
  if (cluster.memory && o.purpose == Purpose::train && !flags.given("--batch"))
    o.train.batch = std::max(o.train.batch, cluster.ranks);

  std::optional<DeviceContext> absent_gpu;
  if (cluster.memory && call.device_options().device == "cuda" && list_gpus().empty())
    absent_gpu.emplace(call.device_options(), describe_generic_gpu(cluster.device_bytes()));
  const DeviceContext& device = absent_gpu ? *absent_gpu : call.device();
  const Model described = o.shape.empty() ? load_model(o.model, ModelFiles::config)
                                          : Model::from_config(config_of(o.shape), o.shape, DType::bf16);
  // The time covers building the graph, every pass, and every plan that was tried.
  const Stopwatch clock;
  Model model =
      Model::from_config(*described.config, described.name, described.graph().parameters.front().stored);
  take_stored_formats(model.graph().parameters, described.graph().parameters);
  const Compiled compiled = compile_for(o, model, device);
  const double milliseconds = clock.seconds() * 1e3;
  o.json ? print_json(o, device, model, compiled, milliseconds)
         : print_text(o, device, model, compiled, milliseconds);
  return kDone;
}

}  // namespace lathe::cli
