#include "graph/layout_check.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "graph/passes/pipeline/stages.h"
#include "graph/passes/tensor/split.h"

namespace lathe {
namespace {

// Those that `works`, among small sizes and those that divide the ranks, up to twice what was asked for.
template <class Works>
std::vector<int> working_sizes(int asked, int64_t ranks, const Works& works) {
  constexpr int kSmall = 16;
  std::vector<int> sizes{1};
  for (int size = 2; size <= std::max(2 * asked, kSmall); ++size) {
    if ((size <= kSmall || size == asked || ranks % size == 0) && works(size)) sizes.push_back(size);
  }
  return sizes;
}

// A rank's share of the model matters most, then the number of ranks, and then how the model is split.
double distance_between(const RankLayout& a, const RankLayout& b) {
  const auto apart = [](int64_t x, int64_t y) {
    return std::abs(std::log2(static_cast<double>(x) / static_cast<double>(y)));
  };
  const Parallelism &p = a.parallelism, &q = b.parallelism;
  return 2 * apart(p.ranks_per_replica(), q.ranks_per_replica()) + apart(p.tensor, q.tensor) +
         apart(p.pipeline, q.pipeline) + (a.ranks == b.ranks ? 0 : 4 + apart(a.ranks, b.ranks));
}

RankLayout nearest_layout(const Graph& model, const RankLayout& asked, Workload workload) {
  const std::vector<int> tensors = working_sizes(
      asked.parallelism.tensor, asked.ranks, [&](int size) { return why_not_split(model, size).empty(); });
  // Some jobs that train also sample, so only one that asked for a pipeline is offered one.
  const bool may_pipeline = workload == Workload::training && asked.parallelism.pipeline > 1;
  const std::vector<int> pipelines = working_sizes(asked.parallelism.pipeline, asked.ranks, [&](int size) {
    return may_pipeline && why_not_pipelined(model, size).empty();
  });
  std::vector<RankLayout> layouts;
  for (const int tensor : tensors) {
    for (const int pipeline : pipelines) {
      const int64_t each = int64_t{tensor} * pipeline;
      const int64_t replicas = workload == Workload::serving ? 1 : std::max<int64_t>(asked.ranks / each, 1);
      layouts.push_back({replicas * each, {tensor, pipeline}});
    }
  }
  return std::ranges::min(layouts, {},
                          [&](const RankLayout& layout) { return distance_between(layout, asked); });
}

}  // namespace

std::string RankLayout::description() const {
  return fmt::format(
      "--tensor-parallel {}{} on {} rank{}", parallelism.tensor,
      parallelism.pipeline > 1 ? fmt::format(" --pipeline-parallel {}", parallelism.pipeline) : "", ranks,
      ranks == 1 ? "" : "s");
}

std::string why_not_layout(const Graph& model, const RankLayout& layout, Workload workload) {
  const auto [tensor, pipeline] = layout.parallelism;
  const int64_t each = layout.parallelism.ranks_per_replica();
  if (pipeline > 1 && workload != Workload::training)
    return "a pipeline cannot sample, as each token would wait for every stage";
  if (std::string reason = tensor > 1 ? why_not_split(model, tensor) : ""; !reason.empty()) return reason;
  if (std::string reason = pipeline > 1 ? why_not_pipelined(model, pipeline) : ""; !reason.empty())
    return reason;
  if (layout.ranks % each != 0) return fmt::format("it needs a multiple of {} ranks", each);
  if (workload == Workload::serving && layout.ranks != each)
    return "all of its ranks have to be one tensor group";
  return "";
}

void check_layout(const Graph& model, const std::string& name, const RankLayout& layout, Workload workload) {
  const std::string reason = why_not_layout(model, layout, workload);
  if (reason.empty()) return;
  fail_input("{} cannot work for {}: {}. The nearest layout that can is {}.", layout.description(), name,
             reason, nearest_layout(model, layout, workload).description());
}

}  // namespace lathe
