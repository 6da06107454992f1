#include "train/trainer.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/error.h"
#include "ops/experts/route.h"
#include "train/objectives/log_prob_collector.h"

namespace lathe {
namespace {

// Scoring drains a pipeline after this many micro-batches for each stage, to ask whether to stop.
constexpr size_t kScoredPerStage = 16;

Weigh weigher(Objective* objective, const Batch& batch, int64_t pass) {
  return [objective, &batch, pass](std::span<const float> log_probs, std::span<float> weights) {
    std::vector<ScoredExample> examples;
    examples.reserve(batch.examples.size());
    for (const Batch::Member& member : batch.examples) {
      examples.push_back({member.index, log_probs.subspan(member.first_scored, member.scored),
                          weights.subspan(member.first_scored, member.scored)});
    }
    std::ranges::sort(examples, {}, &ScoredExample::index);
    objective->weigh(examples, pass);
  };
}

WeighFor weighers(Objective* objective, int64_t pass) {
  if (!objective) return {};
  return [=](const Batch& batch) { return weigher(objective, batch, pass); };
}

}  // namespace

Trainer::Trainer(Session& session, TrainPlan plan, const TrainOptions& options)
    : mesh_(session.device().mesh),
      pipeline_(session.device()),
      store_(session.store()),
      seed_(options.seed),
      executor_(session.bind(std::move(plan.program))),
      optimizer_(session, options) {
  if (plan.validation) validator_ = session.bind(std::move(*plan.validation));
  if (plan.reference) reference_ = session.bind(std::move(*plan.reference));
  refreshes_before_ = store_.refreshes();
  has_balance_loss_ = mesh_.pipeline().any(std::ranges::any_of(
      executor_->program().graph.nodes, [](const Node& node) { return node.is<BalanceLossOp>(); }));
}

double Trainer::sum_over_replicas(double mine) { return mesh_.pipeline().sum(mesh_.data().sum(mine)); }

PackedStep Trainer::pack_step(const StepBatch& batch, int64_t step) const {
  return lathe::pack_step(batch, executor_->program().options, mesh_.data(), seed_, step);
}

bool Trainer::launch(PackedStep step, double learning_rate, const StopSignal& stop) {
  const int64_t trained = std::max<int64_t>(step.counts.trained_tokens, 1);
  objective_ = step.objective;
  trained_tokens_ = trained * step.passes;
  earlier_passes_fault_ = 0;
  for (int64_t pass = 0; pass < step.passes; ++pass) {
    if (const double norm = pass > 0 ? optimizer_.finish() : 0; !std::isfinite(norm))
      earlier_passes_fault_ = norm;
    for (Batch& batch : step.batches) {
      // One divisor for the whole step, so the gradient does not depend on how the step was split.
      batch.loss_scale = optimizer_.loss_scale() / static_cast<float>(step.divisor);
      if (objective_) batch.balance_scale = optimizer_.loss_scale() / static_cast<float>(trained);
    }
    const std::span<const Batch> batches = step.batches;
    const size_t together = pipeline_.stages() > 1 ? batches.size() : 1;
    for (size_t first = 0; first < batches.size(); first += together) {
      if (stop && pass == 0 && first > 0 && stop()) return false;
      pipeline_.run(*executor_, batches.subspan(first, together), first + together == batches.size(),
                    weighers(objective_.get(), pass));
    }
    optimizer_.launch(learning_rate);
  }
  return true;
}

StepResult Trainer::finish() {
  // A refresh that validation brought forward is counted with the step that would have made it.
  const int64_t refreshes = store_.refreshes() - std::exchange(refreshes_before_, store_.refreshes());
  const double loss = sum_over_replicas(executor_->take_loss_sum()) / static_cast<double>(trained_tokens_);
  Outcome outcome = objective_ ? std::exchange(objective_, {})->finish() : Outcome{loss};
  StepResult result{.loss = outcome.loss,
                    .weight_refreshes = refreshes,
                    .loss_scale = optimizer_.loss_scale(),
                    .could_lower_scale = optimizer_.can_lower_scale(),
                    .metrics = std::move(outcome.metrics),
                    .headline = std::move(outcome.headline)};
  if (has_balance_loss_)
    result.balance_loss =
        sum_over_replicas(executor_->take_loss_sum(Loss::balance)) / static_cast<double>(trained_tokens_);
  result.gradient_norm = optimizer_.finish() + earlier_passes_fault_;  // may change the loss scale
  return result;
}

std::optional<double> Trainer::score(const PackedStep& step, Weights weights, const StopSignal& stop) {
  Executor* scorer = (weights == Weights::policy ? validator_ : reference_).get();
  if (!scorer)
    fail("the trainer was planned without {}", weights == Weights::policy ? "validation" : "a reference");
  double sum = 0;
  const std::span<const Batch> batches = step.batches;
  const size_t together = pipeline_.stages() > 1 ? kScoredPerStage * pipeline_.stages() : 1;
  for (size_t first = 0; first < batches.size(); first += together) {
    if (stop && first > 0 && stop()) return {};
    pipeline_.run(*scorer, batches.subspan(first, std::min(together, batches.size() - first)), true,
                  weighers(step.objective.get(), 0));
    sum += scorer->take_loss_sum();
  }
  return sum;
}

std::optional<Outcome> Trainer::evaluate(const StepBatch& batch, const StopSignal& stop) {
  const PackedStep packed = pack_step(batch, 0);
  const std::optional<double> sum = score(packed, Weights::policy, stop);
  if (!sum) return {};
  if (batch.objective) return batch.objective->finish();
  return Outcome{sum_over_replicas(*sum) / static_cast<double>(packed.counts.trained_tokens)};
}

std::optional<std::vector<std::vector<float>>> Trainer::log_probs(const StepBatch& batch, Weights weights,
                                                                  const StopSignal& stop) {
  const auto collector = std::make_shared<LogProbCollector>();
  StepBatch observed = batch;
  observed.objective = collector;
  // The reference may share prompts where training does not.
  const Executor& packed_for = weights == Weights::reference && reference_ ? *reference_ : *executor_;
  if (!score(lathe::pack_step(observed, packed_for.program().options, mesh_.data(), seed_, 0), weights, stop))
    return {};
  return collector->gather(batch.size, mesh_.data());
}

}  // namespace lathe
