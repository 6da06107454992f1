#include "graph/passes/pipeline/stages.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "core/error.h"
#include "graph/flops.h"

namespace lathe {
namespace {

// By node, the block that it stays with. The embeddings go with block 0, and the head is one more block.
std::vector<int32_t> units_of(const Graph& model) {
  std::vector<int32_t> units;
  size_t head = 0;
  for (const Node& node : model.nodes) {
    units.push_back(node.block >= 0 ? node.block : units.empty() ? 0 : units.back());
    if (node.block >= 0) head = units.size();
  }
  const int32_t blocks = head > 0 ? units[head - 1] + 1 : 0;
  std::fill(units.begin() + static_cast<ptrdiff_t>(head), units.end(), blocks);
  return units;
}

// By parameter, the labels of the nodes that read it.
std::vector<std::set<int32_t>> readers_of(const Graph& model, const std::vector<int32_t>& labels) {
  std::vector<std::set<int32_t>> readers(model.parameters.size());
  for (size_t i = 0; i < model.nodes.size(); ++i) {
    model.nodes[i].each_operand([&](Value value, Access) {
      if (model[value].storage == Storage::parameter) readers[model[value].index].insert(labels[i]);
    });
  }
  return readers;
}

// Fills each stage up to `limit`, from the last one, since earlier stages keep more micro-batches'
// activations. The first stage takes what is left, which may be more.
StageBounds fill_stages(const std::vector<double>& costs, int64_t stages, double limit) {
  StageBounds bounds(stages + 1);
  auto first = static_cast<int32_t>(costs.size());
  bounds.back() = first - 1;
  for (int64_t stage = stages - 1; stage > 0; --stage) {
    double cost = costs[--first];
    while (first > stage && cost + costs[first - 1] <= limit) cost += costs[--first];
    bounds[stage] = first;
  }
  return bounds;
}

}  // namespace

std::string why_not_pipelined(const Graph& model, int64_t stages) {
  if (stages == 1) return {};
  const std::vector<int32_t> units = units_of(model);
  const int32_t blocks = units.back();
  if (!std::ranges::is_sorted(units)) return "it has more than one stack of layers";
  if (stages > blocks) return fmt::format("it has only {} layer{}", blocks, blocks == 1 ? "" : "s");
  const std::vector<std::set<int32_t>> readers = readers_of(model, units);
  for (size_t i = 0; i < readers.size(); ++i) {
    if (readers[i].size() > 1 && readers[i] != std::set{0, blocks})
      return fmt::format("several of its layers share {}", model.parameters[i].name());
  }
  return {};
}

StageBounds balance_stages(const Graph& model, int64_t stages, int64_t length) {
  if (const std::string reason = why_not_pipelined(model, stages); !reason.empty())
    fail_input("--pipeline-parallel {}: the model cannot be cut into so many stages, as {}.", stages, reason);
  const std::vector<int32_t> units = units_of(model);
  std::vector<double> costs(std::ranges::max(units) + 1);
  for (size_t i = 0; i < units.size(); ++i) {
    const Flops flops = flops_of(model, model.nodes[i]);
    costs[units[i]] += flops.per_token + flops.per_squared_length * static_cast<double>(length);
  }
  // Bisects for the lowest limit that the first stage keeps to. Costs are whole numbers.
  double low = std::ranges::max(costs), high = std::accumulate(costs.begin(), costs.end(), 0.0);
  while (stages > 1 && high - low >= 1) {
    const double limit = std::floor((low + high) / 2);
    const auto first_end = costs.begin() + fill_stages(costs, stages, limit)[1];
    if (std::accumulate(costs.begin(), first_end, 0.0) <= limit) {
      high = limit;
    } else {
      low = limit + 1;
    }
  }
  return fill_stages(costs, stages, high);
}

Graph assign_stages(Graph model, const StageBounds& bounds, int32_t stage) {
  model.pipeline = {static_cast<int32_t>(bounds.size()) - 1, stage};
  if (model.pipeline.stages == 1) return model;
  std::vector<int32_t> stages = units_of(model);
  for (size_t i = 0; i < stages.size(); ++i) {
    const auto next = std::upper_bound(bounds.begin(), bounds.end() - 1, stages[i]);
    model.nodes[i].stage = stages[i] = static_cast<int32_t>(next - bounds.begin()) - 1;
  }
  const std::vector<std::set<int32_t>> readers = readers_of(model, stages);
  for (size_t i = 0; i < readers.size(); ++i) {
    const bool is_held = readers[i].empty() ? stage == 0 : readers[i].contains(stage);
    model.parameters[i].placement = !is_held                ? Placement::elsewhere
                                    : readers[i].size() > 1 ? Placement::both_ends
                                                            : Placement::here;
  }
  return model;
}

}  // namespace lathe
