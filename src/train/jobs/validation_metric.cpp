#include "train/jobs/validation_metric.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/random.h"
#include "eval/report.h"
#include "generate/tensor_ranks.h"
#include "graph/passes/tensor/split.h"
#include "ops/nn/attention.h"

namespace lathe {
namespace {

// The cache holds a few micro-batches of tokens, so it shrinks with them when memory is short.
SideProgram plan_metric(const Task& task, const Model& model, const CompileOptions& training,
                        const DeviceContext& device) {
  const int64_t tokens = training.capacity.tokens;
  TaskPlan plan = plan_task(task, split_tensors(model.graph(), tensor_rank_of(device)), training,
                            *device.backend, std::clamp<int64_t>(tokens / 8, 1, kRowsAtOnce));
  const int64_t pages = std::clamp(4 * tokens / kPageTokens, plan.least.pages, plan.most.pages);
  return {std::move(plan.program), {pages, std::clamp(pages / 2, plan.least.sequences, plan.most.sequences)}};
}

std::string variant_of(const MetricOptions& o) {
  if (o.max_new_tokens == 0 && o.stop.empty() && o.choice_keys.empty() && o.labels.empty()) return "";
  const std::set<std::string> stops(o.stop.begin(), o.stop.end()), labels(o.labels.begin(), o.labels.end());
  return fmt::format(" {:016x}",
                     hash_text(fmt::format("{} {} {} {}", o.max_new_tokens, stops, o.choice_keys, labels)));
}

}  // namespace

void add_validation_metric_fields(Fields& f, MetricOptions& options) {
  add_metric_fields(f, options, "--val-",
                    "Also measure this, as lathe eval does; it then picks the best step");
}

std::optional<ValidationMetric> validation_metric(const MetricOptions& options, const HeldOutRows& rows,
                                                  const Model& model, const TextFormat& format,
                                                  DeviceContext& device) {
  if (options.kind == Metric::loss) return {};
  if (rows.files.empty())
    fail_input("--val-metric needs something to validate on. Add --val-data or --val-split.");

  require_rereadable(rows.files, "--val-metric");
  std::set<int64_t> held_out;
  std::function<bool(int64_t)> is_chosen;
  if (rows.split) {
    for (const Example& example : *rows.split) held_out.insert(example.row);
    is_chosen = [&](int64_t row) { return held_out.contains(row); };
  }
  const auto task = std::make_shared<const Task>(
      read_task(rows.files, rows.reading, options, model, format, device.threads, is_chosen));
  const auto score = [task, &model](Session& session, const CompileOptions& training,
                                    const StopSignal& stop) -> std::optional<double> {
    SideProgram plan = plan_metric(*task, model, training, session.device());
    const auto results = run_task(session, model, *task, std::move(plan.program), plan.cache, {stop});
    if (!results) return {};
    return report_of(task->metric, *results).scores.front().own.value;
  };
  const auto plan = [task, &model, &device](const CompileOptions& training, const Backend&) {
    return plan_metric(*task, model, training, device);
  };
  return ValidationMetric{.name = std::string(name_of(options.kind)),
                          .score = score,
                          .plan = plan,
                          .variant = variant_of(options)};
}

}  // namespace lathe
