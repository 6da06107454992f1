#include <algorithm>
#include <map>

#include "checkpoints/load.h"
#include "checkpoints/model_fields.h"
#include "cli/command.h"
#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"
#include "generate/decoder.h"
#include "generate/scorer.h"
#include "graph/passes/quantize.h"
#include "models/presets.h"
#include "quant/block_format.h"
#include "train/fields.h"

namespace lathe::cli {
namespace {

struct ExplainOptions {
  std::string model, shape;
  Purpose purpose = Purpose::train;
  Method method = Method::full;
  LoraOptions lora;
  std::optional<Quantization> quantize;
  TrainOptions train;
  int64_t length = 0, ranks = 1;
  bool json = false, all = false;
};

struct Compiled {
  Program program;
  MemoryPlan memory;
  CacheCapacity cache;
};

// What each of several ranks needs.
struct RankCosts {
  int64_t ranks, stage;
  MemoryPlan memory;
  int64_t traffic;  // bytes sent in a step
};

constexpr int64_t kStages = 4;

int64_t length_for(const ExplainOptions& o, const Model& model) {
  return o.length > 0 ? o.length : std::min<int64_t>(model.architecture.context_length, 512);
}

// Each rank does the work that one of `plan`'s ranks does.
std::vector<RankCosts> costs_on_ranks(const ExplainOptions& o, const Model& model, const Program& plan,
                                      const DeviceContext& device) {
  if (o.purpose != Purpose::train) return {};
  CompileOptions how = plan.options;
  const int64_t micro_batches =
      ceil_div(ceil_div(o.train.batch, o.ranks), how.capacity.tokens / length_for(o, model));
  std::vector<RankCosts> costs;
  for (int64_t ranks = 8; ranks <= 1024; ranks *= 2) {
    for (int64_t stage = 0; stage < kStages; ++stage) {
      how.sharding = {ranks, stage};
      const Program program = compile(model.graph(), how, *device.backend);
      costs.push_back(
          {ranks, stage, plan_memory({&program}, *device.backend), traffic_per_step(program, micro_batches)});
    }
  }
  return costs;
}

std::string table_of(const std::vector<RankCosts>& costs) {
  if (costs.empty()) return "";
  std::string text =
      "\nOn many ranks, each with this much work: memory per rank, and traffic sent per rank and step\n  "
      "ranks";
  for (int64_t stage = 0; stage < kStages; ++stage)
    text += fmt::format("{:>25}", fmt::format("ZeRO-{}", stage));
  for (const RankCosts& cost : costs) {
    if (cost.stage == 0) text += fmt::format("\n{:>7}", format_count(cost.ranks));
    text += fmt::format("{:>25}", format_bytes(cost.memory.total()) + ", " + format_bytes(cost.traffic));
  }
  return text + "\n";
}

Json json_of(const MemoryPlan& plan) {
  Json memory;
  for (const auto& [name, bytes] : plan.parts()) memory[name] = bytes;
  return memory;
}

// The kinds of layer that the cache has.
std::vector<std::pair<std::string_view, CachePart>> cache_parts(const Compiled& compiled) {
  const CachePlan plan(compiled.program, compiled.cache);
  std::vector<std::pair<std::string_view, CachePart>> parts{
      {"full", plan.full}, {"window", plan.window}, {"state", plan.state}};
  std::erase_if(parts, [](const auto& part) { return part.second.layers == 0; });
  return parts;
}

std::string cache_table(const Compiled& compiled) {
  std::string text;
  for (const auto& [kind, part] : cache_parts(compiled)) {
    text += fmt::format("  {:<16}{:>12}  {} layers of {} {}\n", kind, format_bytes(part.bytes), part.layers,
                        format_count(part.blocks), kind == "state" ? "slots" : "pages");
  }
  return text.empty() ? text : "\nThe cache, by kind of layer:\n" + text;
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
  if (o.purpose == Purpose::train) {
    TrainPlan plan = plan_training(model.graph(), device, o.train, length, false, Cluster{o.ranks});
    return {std::move(plan.program), plan.memory};
  }
  if (o.purpose == Purpose::decode) {
    DecodePlan plan = plan_decoding(model, device, {o.train.batch, length, o.train.max_tokens});
    return {std::move(plan.program), plan.memory, plan.cache};
  }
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

// The number of weights in each block format.
std::map<std::string, int64_t> weights_by_format(const Graph& graph) {
  std::map<std::string, int64_t> counts;
  for (const Parameter& parameter : graph.parameters) {
    if (!parameter.in_blocks()) continue;
    for (const Piece& piece : parameter.pieces)
      counts[std::string(piece.format->name)] += piece.rows * piece.cols;
  }
  return counts;
}

std::string results_of(const Graph& graph, const Node& node) {
  std::string text;
  node.each_operand([&](Value value, Access access) {
    const ValueInfo& info = graph[value];
    const std::string rows = info.rows == Rows::fixed    ? std::to_string(info.fixed_rows)
                             : info.rows == Rows::scored ? "scored"
                             : info.rows == Rows::routed ? fmt::format("{} * tokens", info.fixed_rows)
                                                         : "tokens";
    if (access == Access::write)
      text += fmt::format(" {}[{}, {}]", name_of(info.form.dtype), rows, info.cols);
  });
  return text;
}

void print_text(const ExplainOptions& o, const DeviceContext& device, const Model& model,
                const Compiled& compiled, double milliseconds) {
  const Graph& graph = compiled.program.graph;
  std::string text;
  bool skipping = false;
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    const Node& node = graph.nodes[i];
    const bool skip = !o.all && node.block > 0;
    if (skip && !skipping) text += "       ... the other blocks (--all shows them)\n";
    skipping = skip;
    if (!skip)
      text += fmt::format("{:>5}  {:<26}{:<48}{}\n", i, name_of(node.op), node.name, results_of(graph, node));
  }
  std::string formats;
  for (const auto& [name, count] : weights_by_format(graph))
    formats += fmt::format(", {} in {}", format_count(count), name);
  print(fmt::format(
      "{}\n{}: {} parameters, {} trained{}\n{} instructions for {}, for up to {} tokens at a time; "
      "compiled in {:.1f} ms\n\nMemory ({} available):\n{}{}",
      text, model.name, format_count(model.parameter_count()), format_count(model.parameter_count(true)),
      formats, format_count(std::ssize(graph.nodes)), device.description(),
      format_count(compiled.program.options.capacity.tokens), milliseconds,
      format_bytes(usable_memory(*device.backend)), compiled.memory.table() + cache_table(compiled),
      table_of(costs_on_ranks(o, model, compiled.program, device))));
}

void print_json(const ExplainOptions& o, const DeviceContext& device, const Model& model,
                const Compiled& compiled, double milliseconds) {
  Json instructions = Json::array(), ranks = Json::array(), cache = Json::object();
  for (const auto& [kind, part] : cache_parts(compiled))
    cache[std::string(kind)] = {{"layers", part.layers}, {"blocks", part.blocks}, {"bytes", part.bytes}};
  for (const Node& node : compiled.program.graph.nodes)
    instructions.push_back({{"op", name_of(node.op)}, {"scope", node.name}});
  for (const RankCosts& cost : costs_on_ranks(o, model, compiled.program, device))
    ranks.push_back({{"ranks", cost.ranks},
                     {"zero", cost.stage},
                     {"memory", json_of(cost.memory)},
                     {"traffic", cost.traffic}});
  print(to_line({{"parameters", model.parameter_count()},
                 {"trained_parameters", model.parameter_count(true)},
                 {"block_formats", weights_by_format(compiled.program.graph)},
                 {"instructions", instructions.size()},
                 {"compile_ms", milliseconds},
                 {"device", device.backend->name()},
                 {"dtype", name_of(device.compute_dtype)},
                 {"max_tokens", compiled.program.options.capacity.tokens},
                 {"memory", json_of(compiled.memory)},
                 {"cache", cache},
                 {"fits", compiled.memory.total() <= usable_memory(*device.backend)},
                 {"ranks", ranks},
                 {"program", instructions}}) +
        "\n");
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
  flags.add("--ranks", o.ranks, {1, 65536}, "Show the program and plan of one of this many ranks");
  flags.add("--zero", o.train.zero, {0, 3}, "Their ZeRO stage (default: the first from 1 up that fits)");
  flags.add("--all", o.all, "List every block's instructions");
  flags.add("--json", o.json, "Print one JSON line");
  add_method_fields(flags, o.method, o.lora);
  add_quantize_field(flags, o.quantize, "Quantize the frozen weight matrices");
  if (!call.parse()) return kDone;
  flags.only_if(o.purpose == Purpose::train, {"--recompute", "--ranks", "--zero"}, "without --for train");
  flags.only_if(o.purpose != Purpose::score, {"--max-tokens"}, "with --for score");
  if (o.model.empty() == o.shape.empty()) fail_input("give either --model or --shape.");

  const DeviceContext& device = call.device();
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
