#include "train/rl/distill_steps.h"

#include <memory>
#include <utility>

#include "core/json.h"
#include "train/preferences/answer_scores.h"

namespace lathe {
namespace {

// It leaves every weight at 1. In place of log-probabilities it gets minus each token's divergence.
class MeanDivergence final : public Objective {
 public:
  MeanDivergence(Outcome report, double tokens, Ranks& ranks)
      : report_(std::move(report)), tokens_(tokens), ranks_(ranks) {}

  void weigh(std::span<const ScoredExample> examples, int64_t) override {
    for (const ScoredExample& example : examples) {
      for (const float negated : example.log_probs) sum_ -= negated;
    }
  }

  Outcome finish() override {
    report_.loss = ranks_.sum(sum_) / tokens_;
    return report_;
  }

 private:
  Outcome report_;
  double tokens_, sum_ = 0;
  Ranks& ranks_;
};

StepBatch batch_to_distill(const std::vector<RolloutGroup>& groups, Ranks& ranks) {
  std::vector<Example> examples;
  double tokens = 0;
  for (const RolloutGroup& group : groups) {
    for (int64_t number = 0; number < std::ssize(group.samples); ++number) {
      examples.push_back(group.example(number));
      tokens += static_cast<double>(group.samples[number].ids.size());
    }
  }
  StepBatch batch = batch_of_answers(std::move(examples), std::ssize(groups.front().samples));
  batch.objective = std::make_shared<MeanDivergence>(report_lengths(groups), tokens, ranks);
  return batch;
}

}  // namespace

DistillSteps::DistillSteps(const PromptSet& prompts, const RolloutPlan& plan, const Path& out,
                           const RunContext& context)
    : context_(context), ranks_(context.session.device().mesh.data()), rollouts_(context, plan, prompts) {
  if (context.session.device().ranks->rank() == 0) log_.emplace(out, context.first_step);
}

StepBatch DistillSteps::batch_for(int64_t step) {
  const auto groups = rollouts_.sample(context_.schedule.examples_of(step), context_.stop);
  if (!groups) throw StepStopped();
  if (log_) {
    for (int64_t index = 0; index < std::ssize(*groups); ++index) {
      for (int64_t sample = 0; sample < std::ssize((*groups)[index].samples); ++sample)
        log_->add(step, index, (*groups)[index], sample, Json::object());
    }
    log_->flush();
  }
  return batch_to_distill(*groups, ranks_);
}

std::optional<Outcome> DistillSteps::validate() {
  const auto groups = rollouts_.sample_held_out(context_.stop);
  if (!groups) return {};
  return context_.trainer.evaluate(batch_to_distill(*groups, ranks_), context_.stop);
}

}  // namespace lathe
