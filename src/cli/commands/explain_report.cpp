#include "cli/commands/explain_report.h"

#include <fmt/format.h>

#include <map>

#include "cli/command.h"
#include "core/json.h"
#include "core/progress.h"
#include "quant/block_format.h"
#include "runtime/tensor_group.h"

namespace lathe::cli {
namespace {

// What each of several ranks needs.
struct RankCosts {
  int64_t ranks, stage;
  MemoryPlan memory;
  int64_t traffic;  // bytes sent in a step
};

constexpr int64_t kStages = 4;

// Each rank does the work that one of `plan`'s ranks does.
std::vector<RankCosts> costs_on_ranks(const ExplainOptions& o, const Model& model, const Program& plan,
                                      const DeviceContext& device) {
  if (o.purpose != Purpose::train || o.cluster.memory || o.cluster.parallelism != Parallelism()) return {};
  CompileOptions how = plan.options;
  const int64_t micro_batches =
      ceil_div(ceil_div(o.train.batch, o.cluster.ranks), how.capacity.tokens / length_for(o, model));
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

std::string layout_text(const ExplainOptions& o, const DeviceContext& device, const Compiled& compiled) {
  if (!compiled.layouts.empty())
    return stage_table(compiled.layouts.front()) +
           (o.cluster.proposes ? proposal_table(compiled.layouts) : "");
  const Program& program = compiled.program;
  const int64_t size = program.graph.tensor.size;
  std::string text;
  if (size > 1) {
    text = fmt::format(
        "\nThat is the first of {} tensor ranks. It sends {} to the others in a run of {} tokens.\n", size,
        format_bytes(tensor_traffic(program)), format_count(program.options.capacity.tokens));
  }
  if (!o.cluster.proposes) return text;
  return text + (compiled.memory.total() <= o.cluster.usable_memory(device)
                     ? fmt::format("Proposed: --tensor-parallel {}\n", size)
                     : "No layout fits. Try a higher --ranks or --ranks-per-node, a lower --batch or --seq, "
                       "or --quantize.\n");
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
    const std::string rows = info.rows == Rows::fixed        ? std::to_string(info.fixed_rows)
                             : info.rows == Rows::scored     ? "scored"
                             : info.rows == Rows::own_tokens ? "own tokens"
                             : info.rows == Rows::routed     ? fmt::format("{} * tokens", info.fixed_rows)
                                                             : "tokens";
    if (access == Access::write)
      text += fmt::format(" {}[{}, {}]", name_of(info.form.dtype), rows, info.cols);
  });
  return text;
}

}  // namespace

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
      format_bytes(o.cluster.usable_memory(device)),
      compiled.memory.table() + cache_table(compiled) + layout_text(o, device, compiled),
      table_of(costs_on_ranks(o, model, compiled.program, device))));
}

void print_json(const ExplainOptions& o, const DeviceContext& device, const Model& model,
                const Compiled& compiled, double milliseconds) {
  Json instructions = Json::array(), ranks = Json::array(), layouts = Json::array(), cache = Json::object();
  for (const LayoutEstimate& layout : compiled.layouts) layouts.push_back(json_of(layout));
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
                 {"fits", compiled.memory.total() <= o.cluster.usable_memory(device)},
                 {"tensor_parallel", compiled.program.graph.tensor.size},
                 {"layout", layouts.empty() ? Json() : layouts.front()},
                 {"proposals", o.cluster.proposes ? layouts : Json::array()},
                 {"ranks", ranks},
                 {"program", instructions}}) +
        "\n");
}

}  // namespace lathe::cli
