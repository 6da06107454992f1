#include "runtime/memory_plan.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "core/error.h"
#include "core/os/launcher.h"
#include "core/progress.h"
#include "runtime/device_context.h"
#include "runtime/parameters/parameter_store.h"
#include "runtime/parameters/shared_gradients.h"

namespace lathe {
namespace {

// The bytes of each sharded parameter that a refresh all-gathers to rebuild its derived copies.
std::vector<int64_t> refresh_gathers(const Program& program) {
  const Sharding& sharding = program.options.sharding;
  std::map<int32_t, std::vector<DType>> types;
  for (const ParameterForm& copy : copies_read_by(program)) {
    if (sharding.splits(program.graph.parameters[copy.parameter]))
      types[copy.parameter].push_back(copy.form.dtype);
  }
  std::vector<int64_t> bytes;
  for (const auto& [index, list] : types) {
    const Parameter& parameter = program.graph.parameters[index];
    bytes.push_back(sharding.whole(parameter) * size_of(communication_dtype(parameter, list)));
  }
  return bytes;
}

}  // namespace

std::vector<std::pair<std::string, int64_t>> MemoryPlan::parts() const {
  return {{"frozen_weights", frozen_weights},
          {"trained_weights", trained_weights},
          {"gradients", gradients},
          {"optimizer", optimizer},
          {"activations", activations},
          {"kv_cache", kv_cache},
          {"total", total()}};
}

std::string MemoryPlan::table() const {
  std::string text;
  for (auto [name, bytes] : parts()) {
    std::replace(name.begin(), name.end(), '_', ' ');
    if (bytes > 0) text += fmt::format("  {:<16}{:>12}\n", name, format_bytes(bytes));
  }
  return text;
}

int64_t usable_memory(const Backend& backend) { return usable_share(backend.available_memory()); }

void require_fit(const MemoryPlan& plan, const Backend& backend, std::string_view remedy,
                 std::optional<int64_t> usable) {
  if (!usable) usable = usable_memory(backend);
  if (plan.total() <= *usable) return;
  fail_input("this needs {} of memory, and the {} has {} to spare:\n{}{}", format_bytes(plan.total()),
             backend.name(), format_bytes(*usable), plan.table(), remedy);
}

MemoryPlan plan_memory(const std::vector<const Program*>& programs, const Backend& backend) {
  MemoryPlan plan;
  // A program may have more parameters than the others, after those that all share.
  const auto count = [](const Program* program) { return program->graph.parameters.size(); };
  const std::vector<Parameter>& parameters = std::ranges::max(programs, {}, count)->graph.parameters;
  const Sharding& sharding = programs.front()->options.sharding;
  int64_t masters = 0, whole_gradients = 0;
  for (const Parameter& parameter : parameters) {
    const bool split = sharding.splits(parameter);
    if (parameter.trained) masters += 4 * (split ? sharding.shard_size(parameter) : parameter.size());
    if (split && !parameter.trained)
      plan.frozen_weights += sharding.shard_size(parameter) * size_of(parameter.stored);
    if (split && !sharding.shards_gradient(parameter)) whole_gradients += 4 * sharding.whole(parameter);
  }
  plan.trained_weights = masters;
  if (sharding.ranks > 1) {
    const std::vector<int64_t> gathers = refresh_gathers(*programs.front());
    if (!gathers.empty()) plan.trained_weights += 2 * *std::max_element(gathers.begin(), gathers.end());
  }

  std::vector<ParameterForm> counted;
  for (const Program* program : programs) {
    for (const ParameterForm& copy : copies_read_by(*program)) {
      if (program != programs.front() && std::find(counted.begin(), counted.end(), copy) != counted.end())
        continue;
      counted.push_back(copy);
      const Parameter& parameter = parameters[copy.parameter];
      (parameter.trained ? plan.trained_weights : plan.frozen_weights) +=
          backend.weight_bytes(parameter.rows, parameter.cols, copy.form);
    }
    plan.activations = std::max(plan.activations, program->arena_bytes);
    if (program->options.purpose == Purpose::train) {
      plan.gradients =
          masters + whole_gradients + shared_gradient_bytes(parameters, program->graph.tensor.size);
      plan.optimizer = 2 * masters;
    }
  }
  return plan;
}

int64_t traffic_per_step(const Program& program, int64_t micro_batches) {
  const Sharding& sharding = program.options.sharding;
  const std::vector<int64_t> gathers = refresh_gathers(program);
  int64_t bytes = std::accumulate(gathers.begin(), gathers.end(), int64_t{0});
  for (const Parameter& parameter : program.graph.parameters) {
    if (!parameter.trained) continue;
    // An all-reduce sends twice as much as a reduce-scatter.
    bytes += !sharding.splits(parameter)           ? 2 * 4 * parameter.size()
             : sharding.shards_gradient(parameter) ? micro_batches * 4 * sharding.whole(parameter)
                                                   : 4 * sharding.whole(parameter);
  }
  for (const Node& node : program.graph.nodes) {
    const auto* move = node.op.get_if<ShardOp>();
    if (move && move->action == ShardOp::Action::gather)
      bytes += micro_batches * program.graph[node.get<ShardOp>().fresh].bytes;
  }
  return bytes / sharding.ranks * (sharding.ranks - 1);
}

int64_t usable_memory_of_rank(const DeviceContext& device) {
  const bool is_shared = device.backend->is_host() && device.ranks->size() > 1;
  return usable_memory(*device.backend) / (is_shared ? local_ranks() : 1);
}

}  // namespace lathe
