#include "train/rl/grpo_steps.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <utility>

#include "core/json.h"
#include "core/progress.h"
#include "train/rl/grpo_objective.h"
#include "train/rl/reward_report.h"

namespace lathe {

GrpoSteps::GrpoSteps(const GrpoTask& task, const RunContext& context)
    : task_(task),
      options_(task.options),
      context_(context),
      ranks_(*context.session.device().ranks),
      rollouts_(context, task.plan, task.prompts) {
  if (ranks_.rank() == 0) log_.emplace(options_.tuning.run.out, context.first_step);
}

StepBatch GrpoSteps::batch_for(int64_t step) {
  const Stopwatch clock;
  auto groups = rollouts_.sample(context_.schedule.examples_of(step), context_.stop);
  if (!groups) throw StepStopped();
  const double rollout_seconds = clock.seconds();
  const auto rewards = task_.rewards.score(*groups, {step - 1, context_.schedule.steps()}, ranks_);
  if (!rewards) throw StepStopped();
  Outcome report = report_rewards(*groups, *rewards, task_.rewards);
  report.metrics.emplace_back("rollout_seconds", rollout_seconds);
  report.metrics.emplace_back("reward_seconds", clock.seconds() - rollout_seconds);

  const Advantages advantages = advantages_of(totals_of(*rewards), options_.scaling);
  for (int64_t index = 0; log_ && index < std::ssize(*groups); ++index) {
    for (int64_t sample = 0; sample < std::ssize(advantages[index]); ++sample) {
      log_->add(step, index, (*groups)[index], sample,
                describe_rewards(rewards->groups[index][sample], advantages[index][sample], task_.rewards));
    }
  }
  if (log_) log_->flush();
  return batch_of(std::move(*groups), advantages, std::move(report));
}

StepBatch GrpoSteps::batch_of(std::vector<RolloutGroup> groups, const Advantages& advantages,
                              Outcome report) {
  StepBatch batch{.passes = options_.iterations};
  const auto examples = std::make_shared<std::vector<Example>>();
  std::vector<TrainedAnswer> answers;
  double samples = 0, tokens = 0;
  for (int64_t index = 0; index < std::ssize(groups); ++index) {
    for (int64_t number = 0; number < std::ssize(advantages[index]); ++number, ++samples) {
      Rollout& sample = groups[index].samples[number];
      if (options_.masks_truncated && sample.is_truncated) continue;
      const auto length = static_cast<double>(sample.ids.size());
      tokens += length;
      // Such a sample counts in the divisor, but has no gradient.
      if (advantages[index][number] == 0 && options_.policy.beta == 0) continue;
      examples->push_back(groups[index].example(number));
      batch.groups.push_back(index);
      answers.push_back({advantages[index][number], options_.loss == GrpoLoss::grpo ? 1 / length : 1,
                         std::move(sample.log_probs)});
    }
  }
  warn_if_nothing_is_learnt(
      std::any_of(answers.begin(), answers.end(), [](const TrainedAnswer& a) { return a.advantage != 0; }));
  const auto allowed = static_cast<double>(options_.rollouts.sampling.max_new_tokens);
  batch.divisor = options_.loss == GrpoLoss::dapo   ? std::max(tokens, 1.0)
                  : options_.loss == GrpoLoss::grpo ? samples
                                                    : samples * allowed;
  batch.size = std::ssize(*examples);
  batch.at = [examples](int64_t index) { return (*examples)[index]; };
  if (options_.policy.beta != 0 && batch.size > 0) {
    auto reference = context_.trainer.log_probs(batch, Weights::reference, context_.stop);
    if (!reference) throw StepStopped();
    for (size_t i = 0; i < answers.size(); ++i) answers[i].reference = std::move((*reference)[i]);
  }
  batch.objective = std::make_shared<GrpoObjective>(
      options_.policy, std::move(answers), GrpoObjective::Totals{*batch.divisor, tokens, batch.passes},
      std::move(report), context_.session.device().mesh.data());
  return batch;
}

void GrpoSteps::warn_if_nothing_is_learnt(bool has_gradient) {
  constexpr int64_t kIdleStepsToWarn = 5;
  idle_steps_ = has_gradient ? 0 : idle_steps_ + 1;
  if (idle_steps_ != kIdleStepsToWarn) return;
  warn(
      fmt::format("for {} steps no trained sample has had an advantage, so there was nothing to learn. Read "
                  "samples.jsonl: "
                  "the task may be too hard or too easy, or --max-new-tokens too low.",
                  idle_steps_));
}

std::optional<Outcome> GrpoSteps::validate(int64_t step) {
  const auto groups = rollouts_.sample_held_out(context_.stop);
  if (!groups) return {};
  const auto rewards = task_.rewards.score(*groups, {step, context_.schedule.steps(), true}, ranks_);
  if (!rewards) return {};
  Outcome report = report_rewards(*groups, *rewards, task_.rewards);
  report.loss = -report.metric("reward").value();
  return report;
}

}  // namespace lathe
